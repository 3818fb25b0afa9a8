"""The ASGI app: routes, the guard around every page, and errors as pages."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from resilience.core.errors import StoreUnavailableError
from resilience.history.errors import HistoryUnavailableError, NotInHistoryError
from resilience.ops.dashboard import pages
from resilience.ops.dashboard.access import Authorize, TokenSessions, own_form, user_of
from resilience.ops.dashboard.rendering import Visit
from resilience.stack import Stack

Endpoint = Callable[[Request], Awaitable[Response]]

_PAGES = {
    "/": pages.summary,
    "/calls": pages.calls,
    "/runs": pages.runs,
    "/find": pages.find,
    "/trace/{id:path}": pages.trace,
    "/agents": pages.agents,
    "/agent": pages.agent,
    "/budgets": pages.budgets,
    "/breakers": pages.breakers,
}
_CHANGES = {"/breakers/open": pages.open_breaker, "/breakers/close": pages.close_breaker}
_STATUSES: dict[type[Exception], int] = {
    HistoryUnavailableError: 503,
    StoreUnavailableError: 503,
    NotInHistoryError: 404,
    ValueError: 400,
}


def dashboard_app(
    stack: Stack, *, token: str | None = None, authorize: Authorize | None = None
) -> Starlette:
    """The dashboard of a stack's namespace, to serve or to mount.

    Give a `token` to sign in with, or `authorize`: a function of the request, sync or async, that
    returns the user's name for the audit log, False, or a response such as a redirect.
    """
    if (token is None) == (authorize is None):
        raise ValueError("The dashboard needs either token= or authorize=, and not both.")
    sessions = None if token is None else TokenSessions(token)
    check = authorize or sessions
    assert check is not None

    def visit(request: Request) -> Visit:
        return Visit(request, stack, can_sign_out=sessions is not None)

    def guarded(page: Callable[[Visit], Response]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            this = visit(request)
            if sessions is not None and "token" in request.query_params:
                return _sign_in(this, sessions, request.query_params["token"], request.url.path)
            user = await user_of(request, check)
            if isinstance(user, Response):
                return user
            if user is None and sessions is not None:
                return this.page("sign_in", 401, then=this.address if this.is_reading else "")
            if user is None:
                raise HTTPException(403, "You may not see this dashboard.")
            this.user = user
            if not this.is_reading:
                this.form = await own_form(request)
            return await run_in_threadpool(_answer, page, this)

        return endpoint

    async def sign_in(request: Request) -> Response:
        assert sessions is not None
        form = await own_form(request)
        return _sign_in(visit(request), sessions, form.get("token", ""), form.get("then", ""))

    def sign_out(this: Visit) -> Response:
        assert sessions is not None
        response = this.redirect("/")
        sessions.end(this.request, response)
        return response

    def problem(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return visit(request).page("problem", error.status_code, message=error.detail)

    routes = [Route("/style.css", _style)]
    routes += (Route(path, guarded(page)) for path, page in _PAGES.items())
    routes += (Route(path, guarded(page), methods=["POST"]) for path, page in _CHANGES.items())
    if sessions is not None:
        routes.append(Route("/sign-in", sign_in, methods=["POST"]))
        routes.append(Route("/sign-out", guarded(sign_out), methods=["POST"]))
    return Starlette(routes=routes, exception_handlers={HTTPException: problem})


def _answer(page: Callable[[Visit], Response], visit: Visit) -> Response:
    try:
        return page(visit)
    except tuple(_STATUSES) as error:
        status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
        return visit.page("problem", status, message=str(error))


def _sign_in(visit: Visit, sessions: TokenSessions, token: str, then: str) -> Response:
    if not sessions.accepts(token.strip()):
        return visit.page("sign_in", 401, then=then, message="That is not the token.")
    path = then.removeprefix(visit.base)
    # Only to one of our own pages.
    response = visit.redirect(path if path[:1] == "/" and path[1:2].isalpha() else "/")
    sessions.begin(visit.request, response)
    return response


def _style(request: Request) -> Response:
    css = files(__package__).joinpath("style.css").read_bytes()
    return Response(css, media_type="text/css", headers={"Cache-Control": "max-age=300"})
