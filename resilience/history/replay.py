"""Makes a stored call again, through the stack."""

from base64 import b64decode
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from resilience.core.call import Call, Handler
from resilience.core.events import Event
from resilience.core.records import CallRecord
from resilience.core.scope import context
from resilience.history.errors import ReplayError
from resilience.history.plain import BYTES
from resilience.history.stored import StoredCall

if TYPE_CHECKING:
    from resilience.stack import Stack


@dataclass(frozen=True)
class Replay:
    reply: Any
    record: CallRecord
    original: StoredCall


class _Api(NamedTuple):
    module: str
    client: str
    method: str
    named: tuple[str, ...] | None = None
    """Arguments passed by name, with the rest as `extra_body`. None passes all by name."""
    model: str = "model"


_APIS = {
    "openai-chat": _Api("openai", "OpenAI", "chat.completions.create", ("messages",)),
    "openai-completions": _Api("openai", "OpenAI", "completions.create", ("prompt",)),
    "openai-responses": _Api("openai", "OpenAI", "responses.create", ()),
    "openai-embeddings": _Api("openai", "OpenAI", "embeddings.create", ("input",)),
    "anthropic-messages": _Api(
        "anthropic", "Anthropic", "messages.create", ("messages", "max_tokens")
    ),
    "gemini": _Api("google.genai", "Client", "models.generate_content"),
    "bedrock-converse": _Api("boto3", "client", "converse", model="modelId"),
}
_BY_LITELLM = {"openai-chat": "completion", "openai-embeddings": "embedding"}
_LEFT_OUT = ("model", "modelId", "stream", "stream_options")
_LONGEST = 600.0


def replay(
    stack: "Stack",
    original: StoredCall,
    model: str | None,
    client: Any,
    link: Callable[[Event], None],
) -> Replay:
    def refusal(why: str) -> ReplayError:
        return ReplayError(f"Call {original.id} cannot be replayed: {why}.")

    if why := original.why_not_replayable:
        raise refusal(why)
    assert original.sent is not None
    route, format, endpoint = original.sent
    if format not in _APIS:
        raise refusal(f"we cannot send requests in its format, {format}")
    elsewhere = client is None and "/" in (model or "") and format in _BY_LITELLM
    records = []

    async def watch(call: Call, call_next: Handler) -> Any:
        records.append(call.record)
        # A prompt that went to a private server must not go to a public one by default.
        if client is None and not elsewhere and call.route.endpoint != endpoint:
            raise refusal(
                f"it went to {endpoint}, and this environment leads to {call.route.endpoint}. "
                "Set the provider's base URL, or give a client"
            )
        return await call_next(call)

    # An answer from the cache would be no replay.
    layers = (each for each in stack.layers if type(each).__name__ != "Cache")
    through = stack.with_layers(watch, *layers)
    request = {k: v for k, v in _with_bytes(original.request).items() if k not in _LEFT_OUT}
    try:
        with context(metadata=original.metadata, **{**original.labels, "replay_of": original.id}):
            if elsewhere or (client is None and route == "LitellmRoute"):
                reply = getattr(through, _BY_LITELLM[format])(model or original.model, **request)
            else:
                api = _APIS[format]
                sdk = nullcontext(client) if client else closing(_default_client(api, refusal))
                with sdk as opened:
                    reply = _send(api, through.wrap(opened), model or original.model, request)
    finally:
        for record in records:
            event = Event("replay", record.id, "", original.labels, record.started)
            event.nest_in(original)
            link(event)
    return Replay(reply, records[-1], original)


def _default_client(api: _Api, refusal: Callable[[str], ReplayError]) -> Any:
    try:
        make = getattr(import_module(api.module), api.client)
        return make("bedrock-runtime") if api.module == "boto3" else make()
    except Exception as error:
        why = f"no {api.module} client can be made here ({type(error).__name__}). Is its key set?"
        raise refusal(why + " Otherwise give a client") from error


def _send(api: _Api, client: Any, model: str, request: dict[str, Any]) -> Any:
    if type(client).__name__.startswith("Async"):
        raise TypeError("A replay needs a sync client. In async code, give it to areplay.")
    if api.module == "google.genai":  # What is stored is the body that its SDK made.
        request = {"contents": "-", "config": {"http_options": {"extra_body": request}}}
    elif api.named is not None:
        named = {name: request.pop(name) for name in api.named if name in request}
        request = {**named, "extra_body": request, "timeout": _LONGEST}
    return attrgetter(api.method)(client)(**{api.model: model}, **request)


def _with_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_bytes(item) for item in value]
    if isinstance(value, dict):
        if value.keys() == {BYTES}:
            return b64decode(value[BYTES])
        return {name: _with_bytes(item) for name, item in value.items()}
    return value
