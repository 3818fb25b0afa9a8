"""Sends a request through litellm, to any provider."""

from collections.abc import Mapping
from typing import Any, TypeVar

from budgets.names import bare_name, prefix_of
from resilience.clients.adapter import (
    UNNAMED,
    Borrowed,
    ClientCall,
    ClientRoute,
    endpoint_of,
    is_from,
    mixed,
    repeatable,
)
from resilience.clients.errors import litellm_would_not_send
from resilience.clients.formats.embeddings import EMBEDDINGS
from resilience.clients.formats.openai_chat import CHAT, COMPLETIONS
from resilience.clients.litellm_access import access_of, address_in, provider_named, route_for
from resilience.clients.litellm_loader import load, preload
from resilience.clients.litellm_usage import WithoutGuesses, tolerate_bad_usage
from resilience.clients.portability import portable
from resilience.clients.streams import lookalike
from resilience.core.errors import UnsuitableTargetError
from resilience.core.format import Request
from resilience.core.port import Port, drive
from resilience.core.route import Source, Target
from resilience.core.stream import Stream

C = TypeVar("C", bound=ClientCall)


class LitellmCall(ClientCall):
    extra: frozenset[str] = frozenset()
    """The names in `request` that came in `extra_body`."""


class LitellmRoute(ClientRoute):
    def send(self, call: Any) -> Any:
        exchange = self.exchange(call)
        return exchange if call.port.is_async else drive(exchange)

    async def exchange(self, call: LitellmCall) -> Any:
        request = {k: v for k, v in call.request.items() if k not in call.extra}
        if call.extra:
            request["extra_body"] = {k: v for k, v in call.request.items() if k in call.extra}
        return await self.invoke(call, call.send, copied(request))

    async def invoke(self, call: ClientCall, function: Any, request: Request) -> Any:
        """Call one of litellm's functions, for exactly one request."""
        litellm = load()
        tolerate_bad_usage()
        arguments = {**request, **copied(call.access)}
        if call.model != UNNAMED:
            arguments["model"] = _named(call.alias or call.model, call.access)
        if is_from(client := arguments.get("client"), "openai", "BaseClient"):
            arguments["client"] = client.copy()  # type: ignore[union-attr]
        if self.priced:  # The others have no retries, and some would pass these to the provider.
            arguments["max_retries"] = arguments["num_retries"] = 0
            if litellm.num_retries:  # it takes 0 for "not set", and this policy for "never"
                arguments["retry_policy"] = litellm.types.router.RetryPolicy()
            if litellm.model_fallbacks and self.format is CHAT:  # No budget would admit them.
                arguments["fallbacks"] = []
        else:
            arguments = repeatable(arguments)  # An earlier attempt has read the files.
        if call.target is not None:
            arguments.setdefault("drop_params", False)
        try:
            return await call.port.result(function(**arguments))
        except Exception as error:
            if call.target is None or not litellm_would_not_send(error):
                raise
            # Its message quotes the request's values, so ours cannot.
            raise UnsuitableTargetError(
                "the model does not take the request's parameters"
            ) from None

    def source(self, call: ClientCall, reply: Any) -> Source | None:  # type: ignore[override]
        if not call.stream:
            return None
        chunks = reply
        if self.format is CHAT:
            asked_for_usage = (call.request.get("stream_options") or {}).get("include_usage")
            chunks = WithoutGuesses(reply, keep_usage=bool(asked_for_usage))
        elif self.format is COMPLETIONS:
            reply = reply.completion_stream
        return chunks, reply.aclose if call.port.is_async else reply.close

    def present(self, call: ClientCall, reply: Any, stream: Stream) -> Any:  # type: ignore[override]
        return lookalike(reply, stream, call.port.is_async)

    def retarget(self, call: LitellmCall, target: Target) -> LitellmCall:  # type: ignore[override]
        self.check_fallback(call, target)
        params, access = access_of(target, self.format)
        provider = provider_named(target.model, access, fallback=True)
        same_provider = provider == provider_named(call.alias or call.model, call.access)
        address = address_in(access)
        if same_provider and (address is None or endpoint_of(address) == self.endpoint):
            kept = {k: v for k, v in call.access.items() if k != "deployment_id"}
            if "api_key" in access:  # another account
                kept = {
                    k: v for k, v in kept.items() if k in ("api_base", "base_url", "api_version")
                }
            access = {**kept, **access}
        elif call.extra and not same_provider:
            names = ", ".join(sorted(call.extra))
            raise UnsuitableTargetError(f"extra_body ({names}) is meant for {self.provider}")
        request = {**call.request, **params}
        if not (same_provider or self.format.embedding or _both_claude(call.model, target.model)):
            if "contents" in request:
                raise UnsuitableTargetError("requests to this endpoint are not translated")
            # litellm itself drops the bookkeeping.
            request |= portable(request, call.model, target.model)
        route = route_for(type(self), self.format, target.model, access, self.retries)
        if route.deployment and address is None and route.deployment != bare_name(target.model):
            raise UnsuitableTargetError("it would reach the same deployment; give it an api_base")
        return sent_to(call.replace(route=route, request=request, access=access), target.model)

    def prepare(self, target: Target) -> None:
        preload()

    def circumstances(self, call: ClientCall) -> Any:
        if self.format not in (CHAT, EMBEDDINGS):  # `load` rebuilds only these
            return None
        named = {name: str(value) for name, value in call.access.items() if name != "client"}
        client = call.access.get("client")
        sent = [
            getattr(client, name, "") for name in ("_custom_headers", "organization", "project")
        ]
        return [self.url, call.model, named, repr(sent)]

    def dump(self, call: ClientCall, reply: Any) -> Any:  # type: ignore[override]
        return reply.model_dump(mode="json", warnings=False)

    def load(self, call: ClientCall, dumped: Any) -> Any:  # type: ignore[override]
        litellm = load()
        if not self.format.embedding:
            return litellm.ModelResponse(**copied(dumped))
        usage = litellm.Usage(**(dumped.get("usage") or {}))
        return litellm.EmbeddingResponse(**{**copied(dumped), "usage": usage})

    def dump_chunk(self, call: Any, chunk: Any) -> Any:
        return chunk.model_dump(mode="json", warnings=False)

    def load_stream(self, call: Any, dumped: list[Any]) -> tuple[Any, list[Any]]:
        litellm = load()
        empty = object.__new__(mixed(Borrowed, litellm.CustomStreamWrapper))
        return empty, [litellm.ModelResponseStream(**each) for each in dumped]


def sent_to(call: C, model: str) -> C:
    """The call, named for the Azure deployment that will run it, or else for the model."""
    deployment = call.access.get("deployment_id") or getattr(call.route, "deployment", "")
    return call.replace(model=deployment or model, alias=model)


def function_for(litellm: Any, name: str, port: Port) -> Any:
    return getattr(litellm, f"a{name}" if port.is_async else name)


def _both_claude(first: str, second: str) -> bool:
    return "claude" in first and "claude" in second


def _named(model: str, access: Mapping[str, Any]) -> str:
    # Behind OpenAI's protocol, a prefix is a part of the name that the server knows.
    provider = access.get("custom_llm_provider")
    return f"{provider}/{model}" if provider and prefix_of(model) not in ("", provider) else model


def copied(value: Any) -> Any:
    """litellm changes the messages and tools that it is given."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if type(value) is list else value
