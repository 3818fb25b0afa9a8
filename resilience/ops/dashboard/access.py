"""Who may see the dashboard, and which requests may change something."""

import hmac
import inspect
import time
from collections.abc import Awaitable, Callable
from urllib.parse import parse_qsl, urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

Verdict = str | bool | Response | None
Authorize = Callable[[Request], Verdict | Awaitable[Verdict]]

SHORTEST_TOKEN = 16
SESSION_SECONDS = 12 * 3600
MAX_FORM = 16_384
FORM_COOKIE = "resilience_form"
UNNAMED_USER = "dashboard"


class TokenSessions:
    """A cookie signed with the token, so that any worker can check it and none keeps state."""

    def __init__(self, token: str) -> None:
        if not isinstance(token, str) or len(token) < SHORTEST_TOKEN:
            raise ValueError(f"The dashboard's token needs at least {SHORTEST_TOKEN} characters.")
        self._token = token
        # Browsers share a host's cookies between its ports, so each token has a name of its own.
        self.cookie = f"resilience_{self._signature('name')[:4]}"

    def accepts(self, token: str) -> bool:
        return _same(token, self._token)

    def begin(self, request: Request, response: Response) -> None:
        ends = str(int(time.time()) + SESSION_SECONDS)
        set_cookie(request, response, self.cookie, f"{ends}.{self._signature(ends)}")

    def end(self, request: Request, response: Response) -> None:
        response.delete_cookie(self.cookie, path=base_path(request) or "/")

    def __call__(self, request: Request) -> bool:
        ends, _, signature = request.cookies.get(self.cookie, "").partition(".")
        return _same(signature, self._signature(ends)) and int(ends) > time.time()

    def _signature(self, text: str) -> str:
        return hmac.digest(self._token.encode(), text.encode(), "sha256").hex()


async def user_of(request: Request, authorize: Authorize) -> str | Response | None:
    """The user's name, the host app's own answer, or None for a stranger."""
    verdict = await run_in_threadpool(authorize, request)
    if inspect.isawaitable(verdict):
        verdict = await verdict
    if isinstance(verdict, bool) or verdict is None:
        return UNNAMED_USER if verdict else None
    if not isinstance(verdict, str | Response):
        # Such as an anonymous user's object, which must not pass for a yes.
        raise TypeError(
            "authorize must return the user's name, True, False, None or a Response, "
            f"not {type(verdict).__name__}."
        )
    return verdict or None


async def own_form(request: Request) -> dict[str, str]:
    """The fields of a form, if it came from one of our pages."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM:
            raise HTTPException(413, f"A form can have {MAX_FORM:,} bytes.")
    form = dict(parse_qsl(body.decode(errors="replace")))
    expected = request.cookies.get(FORM_COOKIE)
    if not (expected and _same(form.get("form_key", ""), expected) and _same_origin(request)):
        raise HTTPException(403, "That form did not come from this dashboard. Reload the page.")
    return form


def base_path(request: Request) -> str:
    """Where the app is mounted."""
    return str(request.scope.get("root_path", "")).rstrip("/")


def set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    path, secure = base_path(request) or "/", request.url.scheme == "https"
    response.set_cookie(name, value, path=path, secure=secure, httponly=True, samesite="lax")


def _same_origin(request: Request) -> bool:
    # A site on another port or subdomain can set our cookies, but cannot fake these headers.
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    origin = request.headers.get("origin")
    return origin is None or urlsplit(origin).netloc == request.headers.get("host")


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
