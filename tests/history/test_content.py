"""Stored prompts and replies: redaction, retention and replay."""

import pickle
from datetime import UTC, datetime, timedelta

import pytest

from resilience import (
    Budget,
    BudgetExceededError,
    Cache,
    History,
    ReplayError,
    Usage,
    context,
    last_call,
)
from resilience.history import capture
from resilience.testing import FakeProvider, Reply, ToolCall
from tests.calls import MESSAGES, ask
from tests.histories import stored_bytes

KEY = "sk-proj-" + "k3y" * 10
SENDERS = {
    "chat": ("openai", "gpt-4o", "chat.completions.create", {"messages": MESSAGES}),
    "responses": ("openai", "gpt-4o", "responses.create", {"input": "Hello"}),
    "messages": (
        *("anthropic", "claude-sonnet-4-6", "messages.create"),
        {"messages": MESSAGES, "max_tokens": 99},
    ),
    "gemini": (
        *("google", "gemini-2.5-flash", "models.generate_content"),
        {"contents": "Hello", "config": {"temperature": 0.5}},
    ),
    "converse": (
        *("bedrock", "amazon.nova-lite-v1:0", "converse"),
        {"messages": [{"role": "user", "content": [{"text": "Hello"}]}]},
    ),
}


def send(stack, provider, api, stream=False):
    sdk, model, path, request = SENDERS[api]
    request = {"modelId" if api == "converse" else "model": model, **request}
    if stream and api in ("gemini", "converse"):
        path += "_stream"
    elif stream:
        request["stream"] = True
    method = stack.wrap(getattr(provider, sdk)())
    for name in path.split("."):
        method = getattr(method, name)
    reply = method(**request)
    if stream:
        list(reply["stream"] if api == "converse" else reply)
    return last_call()


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


def test_nothing_is_stored_unless_asked_for(keeping, call):
    plain, prompts, replies = keeping(), keeping(prompts=True), keeping(replies=True)
    found = [each.history.get(call(each).id) for each in (plain, prompts, replies)]

    assert [(each.request is not None, each.reply is not None) for each in found] == [
        (False, False),
        (True, False),
        (False, True),
    ]
    assert found[0].details == "never stored"
    assert found[1].request == {"model": "a", "messages": MESSAGES}
    assert found[2].reply["choices"][0]["message"]["content"] == "Hello from the fake provider."


def test_the_request_is_stored_as_it_was_sent_and_stays_out_of_the_record(keeping, call):
    stack, request = keeping(prompts=True), said("My first question")
    record = call(stack, "a", request)
    request["messages"].append({"role": "user", "content": "Later"})

    assert len(stack.history.get(record.id).request["messages"]) == 1
    assert b"question" not in pickle.dumps(record) + repr(record.to_dict()).encode()


@pytest.mark.parametrize("api", SENDERS)
def test_every_apis_stream_is_stored_as_text_and_replayed(make_local_stack, provider, api):
    stack = make_local_stack(history=History(prompts=True, replies=True))
    record = send(stack, provider, api, stream=True)

    replayed = stack.history.replay(record.id)

    assert stack.history.get(record.id).reply == "Hello from the fake provider."
    assert "Hello from the fake provider." in str(stack.history.get(replayed.record.id).reply)
    first, second = (each.body for each in provider.requests)
    assert second == {k: v for k, v in first.items() if not k.startswith("stream")}


def test_secrets_and_what_the_user_names_are_redacted(
    keeping, call, provider, history_url, tmp_path
):
    rules = {"redact_fields": ["ssn"], "redact_patterns": [r"\w+@example\.com", r"\d{4} \d{4}"]}
    stack = keeping(prompts=True, replies=True, placeholder=r"[\1]", **rules)
    provider.script(
        Reply(tool_calls=[ToolCall("save", {"SSN": "078-05-1120", "city": "Oslo"})]),
        Reply(text="Card 4111 2222 is yours"),
    )
    request = said(f"I am ann@example.com, key {KEY}") | {"extra_headers": {"X-Own": "hunter2"}}
    with stack.span("tool", "login", password="hunter2"):
        first = call(stack, "a", request, metadata={"user": {"Api-Key": "hunter2", "id": 7}})
    streamed = call(stack, "a", {"stream": True})

    stored = stack.history.get(first.id)
    assert stored.request["messages"][0]["content"] == r"I am [\1], key [\1]"
    assert stored.metadata == {"user": {"Api-Key": r"[\1]", "id": 7}}
    assert stack.history.get(streamed.id).reply == r"Card [\1] is yours"
    on_disk = stored_bytes(history_url, tmp_path)
    assert b"Oslo" in on_disk
    for secret in ("hunter2", KEY, "078-05", "ann@"):
        assert secret.encode() not in on_disk
    with pytest.raises(ReplayError, match="redacted"):
        stack.history.replay(first.id)


def test_a_functions_request_is_stored_and_its_key_is_not(keeping, provider, history_url, tmp_path):
    stack = keeping(prompts=True)

    @stack
    def seen(model, api_key):
        return ask(provider.openai(api_key=api_key), model)

    @stack(estimate=Usage(input_tokens=1))
    def unseen(model, text, openai_api_key, client):
        return "done"

    seen("a", "hunter2")
    unseen("a", "Some text", "hunter2", object())

    inner, own = stack.history
    assert inner.request == {"model": "a", "messages": MESSAGES}
    assert own.request["text"] == "Some text"
    assert b"hunter2" not in stored_bytes(history_url, tmp_path)
    with pytest.raises(ReplayError, match="no request was seen"):
        stack.history.replay(own.id)


def test_a_generators_reply_is_stored_once(make_local_stack, provider):
    stack = make_local_stack(history=History(replies=True))

    @stack
    def passing_on(model):
        for chunk in ask(provider.openai(), model, stream=True):
            yield chunk.choices[0].delta.content

    @stack
    def making_up(model):
        yield from ("Made", " up")

    list(passing_on("gpt-4o")), list(making_up("gpt-4o"))

    assert [each.reply for each in stack.history] == ["Hello from the fake provider.", "Made up"]


def test_a_request_that_is_too_large_says_so(keeping, call, monkeypatch):
    monkeypatch.setattr(capture, "MAX_CONTENT", 1000)
    stack = keeping(prompts=True)

    with pytest.raises(ReplayError, match="over 1,000 bytes"):
        stack.history.replay(call(stack, "a", said("x" * 2000)).id)


def test_a_replay_is_linked_charged_and_not_from_the_cache(keeping, call, provider):
    stack = keeping(Cache(), Budget(total=1, per="tenant"), prompts=True)
    original = call(stack, "a", {"temperature": 0, "max_tokens": 9}, tenant="acme")

    same = stack.history.replay(original.id)
    other = stack.history.replay(original.id, model="b")

    assert [each.body for each in provider.requests[1:]] == [
        provider.requests[0].body,
        provider.requests[0].body | {"model": "b"},
    ]
    assert other.reply.choices[0].message.content == "Hello from the fake provider."
    assert stack.history.get(other.record.id).replay_of == original.id
    assert stack.history.replays(original.id) == [same.record.id, other.record.id]
    assert stack.budgets.status(tenant="acme")[0].spent == 3 * original.total_cost
    stack.budgets.set("total", 0, tenant="acme")
    with pytest.raises(BudgetExceededError):
        stack.history.replay(original.id)


def test_a_replay_on_another_provider_and_of_a_litellm_call(make_local_stack, provider):
    stack = make_local_stack(history=History(prompts=True))
    stack.completion("openai/gpt-4o", MESSAGES, api_key="hunter2")

    for model in (None, "anthropic/claude-sonnet-4-6"):
        stack.history.replay(next(iter(stack.history)).id, model=model)

    assert [each.model for each in provider.requests] == ["gpt-4o", "gpt-4o", "claude-sonnet-4-6"]
    assert "hunter2" not in str([each.request for each in stack.history])


def test_a_prompt_is_not_replayed_to_another_server_by_accident(keeping, provider):
    stack = keeping(prompts=True)
    with FakeProvider() as private, private.openai() as sdk:
        ask(stack.wrap(sdk))
        id = last_call().id

        with pytest.raises(ReplayError, match="this environment leads to"):
            stack.history.replay(id)
        stack.history.replay(id, client=sdk)

        assert (private.count(), provider.count()) == (2, 0)


def test_details_go_first_and_rows_later(keeping, call, clock, provider, history_url, tmp_path):
    began = datetime(2024, 1, 1, tzinfo=UTC)

    def later(days):
        """The history, after a new worker with the default options has written to it."""
        clock.set(began + timedelta(days=days))
        with keeping(clock=clock) as stack:
            call(stack)
        return stack.history

    clock.set(began)
    provider.script(Reply(status=400))
    with keeping(prompts=True, keep_details_days=40, keep_days=400, clock=clock) as stack:
        with pytest.raises(Exception, match="400"), stack.span("tool", "find", q="private"):
            call(stack, "a", said("private"), metadata={"note": "private"})
        id = last_call().id

    assert later(39).get(id).details == "stored"
    kept = later(41).get(id)
    assert (kept.details, kept.request, kept.metadata) == ("purged", None, None)
    assert kept.error.startswith("BadRequestError 400")
    assert b"private" not in stored_bytes(history_url, tmp_path)
    with pytest.raises(ReplayError, match="purged"):
        later(399).replay(id)
    history = later(401)
    assert (history.count(), history.status("error").count(), history.events()) == (4, 0, [])


def test_a_test_clock_in_the_future_expires_nothing(keeping, call, clock):
    with keeping() as stack:
        call(stack)
    clock.set(datetime.now(UTC) + timedelta(days=1000))
    with keeping(clock=clock) as ahead:
        call(ahead)

    assert ahead.history.count() == 2


def test_purging_a_tenant_leaves_nothing_of_it(keeping, call, history_url, tmp_path, monkeypatch):
    monkeypatch.setattr("resilience.history.totals.STEP", 1)
    stack = keeping(prompts=True)
    for tenant in ("leaving", "staying"):
        with context(tenant=tenant), stack.run("job"):
            stack.emit("state", "note", text=f"from {tenant}")
            call(stack, "a", said(f"from {tenant}"))

    assert stack.history.tenant("staying").purge(details_only=True) == 1
    assert stack.history.tenant("leaving").purge() == 1

    on_disk = stored_bytes(history_url, tmp_path)
    assert b"leaving" not in on_disk
    assert b"from staying" not in on_disk
    assert [each.details for each in stack.history] == ["purged"]
    assert list(stack.history.cost_by("tenant")) == ["staying"]
