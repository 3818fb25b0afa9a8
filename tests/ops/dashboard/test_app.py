"""The dashboard's pages and its guard, over HTTP."""

import re
import subprocess
import sys
import time

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount
from starlette.testclient import TestClient

from resilience import Breaker, Budget, context
from resilience.ops.dashboard import access, dashboard_app, pages
from resilience.testing import Reply
from tests.calls import dime

TOKEN = "a-long-enough-token"
PAGES = ("/", "/calls", "/runs", "/agents", "/agent?name=support", "/budgets", "/breakers")
MARKUP = '"><img src=x>'


def signed_in(stack):
    client = TestClient(dashboard_app(stack, token=TOKEN))
    client.get(f"/?token={TOKEN}")
    return client


def form(client, page="/breakers", **fields):
    return {
        "form_key": re.search('name="form_key" value="(.+?)"', client.get(page).text)[1],
        **fields,
    }


def test_it_cannot_be_built_without_a_guard(make_local_stack):
    for options in ({}, {"token": ""}, {"token": "short"}, {"token": TOKEN, "authorize": bool}):
        with pytest.raises(ValueError, match="token"):
            dashboard_app(make_local_stack(), **options)


def test_every_route_needs_a_session(make_local_stack):
    stack = make_local_stack(namespace="private-name")
    app = dashboard_app(stack, token=TOKEN)
    client = TestClient(app)
    fields = form(client, "/", model="a")

    for route in app.routes:
        if route.path != "/style.css":
            method = "POST" if "POST" in route.methods else "GET"
            reply = client.request(method, route.path, data=fields)
            assert (reply.status_code, "private-name" in reply.text) == (401, False), route.path
    assert client.get("/?token=é-wrong").status_code == 401
    assert stack.breakers.status() == []


def test_signing_in_and_out(make_local_stack, monkeypatch):
    client = TestClient(dashboard_app(make_local_stack(), token=TOKEN))

    back = client.post("/sign-in", data=form(client, "/", token=TOKEN, then="/calls?agent=x"))
    assert (back.status_code, back.url.path, back.url.query) == (200, "/calls", b"agent=x")
    assert TOKEN not in str(dict(client.cookies))
    assert client.post("/sign-out", data=form(client)).status_code == 401

    away = form(client, "/", token=TOKEN, then="//localhost/x")
    assert client.post("/sign-in", data=away, follow_redirects=False).headers["location"] == "/"
    later = time.time() + access.SESSION_SECONDS + 1
    monkeypatch.setattr(access, "time", type("Later", (), {"time": lambda: later}))
    assert client.get("/").status_code == 401


def test_only_our_own_forms_change_anything(make_local_stack):
    stack = make_local_stack()
    client = signed_in(stack)
    fields = form(client, model="a")

    assert client.get("/breakers/open?model=a").status_code == 405
    for data, headers, status in [
        ({"model": "a"}, {}, 403),
        (fields | {"form_key": "other"}, {}, 403),
        (fields, {"Sec-Fetch-Site": "same-site"}, 403),
        (fields, {"Origin": "http://testserver:81"}, 403),
        (fields | {"reason": "x" * 20_000}, {}, 413),
        (fields | {"duration": "soon"}, {}, 400),
        (fields | {"model": " "}, {}, 400),
    ]:
        assert client.post("/breakers/open", data=data, headers=headers).status_code == status
    assert stack.audit() == []


def test_mounted_with_the_host_apps_own_auth(make_local_stack):
    async def authorize(request):
        user = request.headers.get("x-user")
        return {None: RedirectResponse("/login"), "guest": False, "odd": object()}.get(user, user)

    stack = make_local_stack()
    host = Starlette(routes=[Mount("/admin/llm", dashboard_app(stack, authorize=authorize))])
    client = TestClient(host, headers={"x-user": "on-call"})

    page = client.post(
        "/admin/llm/breakers/open", data=form(client, "/admin/llm/breakers", model="a")
    )

    assert page.url.path == "/admin/llm/breakers"
    assert {*re.findall('(?:href|action)="(/[a-z]+/[a-z]+)/', page.text)} == {"/admin/llm"}
    assert [(each.by, each.action) for each in stack.audit()] == [("on-call", "breakers open")]
    assert client.get("/admin/llm/", headers={"x-user": "guest"}).status_code == 403
    assert TestClient(host).get("/admin/llm/", follow_redirects=False).status_code == 307
    with pytest.raises(TypeError, match="authorize must return"):
        client.get("/admin/llm/", headers={"x-user": "odd"})


def test_every_page_has_an_empty_state(keeping):
    client = signed_in(keeping())

    for path in PAGES:
        assert 'class="card empty"' in client.get(path).raise_for_status().text, path


def test_stored_text_is_shown_as_text(keeping, call, provider):
    provider.always(dime(text=MARKUP))
    stack = keeping(
        Breaker(), Budget(daily=1, per="tenant", unit="calls"), prompts=True, replies=True
    )
    with context(tenant=MARKUP + "\ud800"), stack.run(MARKUP, id=MARKUP) as run:
        event = stack.emit("state", MARKUP, text=MARKUP)
        record = call(stack, MARKUP, agent=MARKUP, version=MARKUP, metadata={MARKUP: MARKUP})
    stack.breakers.open(MARKUP, reason=MARKUP)
    client = signed_in(stack)
    traces = [f"/find?id={id}" for id in (record.id, run.id, event.id)]

    for path in (
        *PAGES[:4],
        *PAGES[5:],
        f"/agent?name={MARKUP}",
        f"/calls?model={MARKUP}",
        *traces,
    ):
        reply = client.get(path).raise_for_status()
        assert ("&lt;img" in reply.text, "<img" in reply.text) == (True, False), path
        assert "default-src 'none'" in reply.headers["content-security-policy"]


def test_calls_and_long_traces_are_paged(keeping, call, monkeypatch):
    monkeypatch.setattr(pages, "PAGE", 2)
    monkeypatch.setattr(pages, "MAX_STEPS", 4)
    stack = keeping()
    with stack.run("job"):
        ids = [call(stack, agent="support").id for _ in range(3)]
    client = signed_in(stack)

    first = client.get("/calls?agent=support&tenant=").text
    older = re.search('rel="next" href="(.+?)"', first)[1].replace("&amp;", "&")

    assert re.findall(r"/trace/(\w+)", first + client.get(older).text) == ids[::-1]
    assert "Steps 5 to 7 of 7" in client.get(f"/trace/{ids[2]}").text


def test_versions_are_compared(keeping, call, provider):
    stack = keeping()
    for version, tokens in ((9, 1000), (10, 500)):
        provider.script(Reply(input_tokens=tokens))
        call(stack, agent="support", version=version)
    client = signed_in(stack)

    assert 'better">-50.0%' in client.get("/agent?name=support").text
    assert 'worse">+100.0%' in client.get("/agent?name=support&before=10&after=9").text


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/?period=never", 400, "is not a period"),
        ("/?since=0001-01-01&until=9999-12-31", 400, "period"),
        ("/calls?min_cost=lots", 400, "must be a number"),
        ("/calls?before=x", 404, "has no call"),
        ("/trace/x", 404, "has no call or run"),
        ("/nowhere", 404, "Not found"),
    ],
)
def test_mistakes_are_explained(make_local_stack, path, status, message):
    reply = signed_in(make_local_stack()).get(path)

    assert (reply.status_code, message in reply.text) == (status, True)


def test_without_a_history_the_stores_pages_still_work(make_local_stack):
    client = signed_in(make_local_stack(history=False))

    assert (client.get("/").status_code, client.get("/breakers").status_code) == (503, 200)


@pytest.mark.parametrize(
    ("words", "expected"), [(["dashboard"], "No calls"), (["demo", "--dashboard"], "researcher")]
)
def test_the_command_serves_on_loopback_and_prints_its_token(words, expected):
    command = [sys.executable, "-m", "resilience.ops", *words, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stdout if "token=" in line).split()[1]
            with httpx.Client(follow_redirects=True, timeout=60) as client:
                stranger, page = client.get(address.partition("?")[0]), client.get(address)
        finally:
            process.terminate()

    assert address.startswith("http://127.0.0.1:")
    assert (stranger.status_code, expected in page.text, process.returncode) == (401, True, 0)
