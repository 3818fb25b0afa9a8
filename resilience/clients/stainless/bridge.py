"""A fallback to another provider: litellm sends it, and the caller gets its own SDK's types."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypeGuard

from budgets.prices import bare_name
from resilience.clients.errors import classify
from resilience.clients.formats.anthropic_messages import MESSAGES
from resilience.clients.litellm_access import access_of, provider_named, route_for
from resilience.clients.litellm_loader import ready
from resilience.clients.litellm_route import LitellmRoute, copied, function_for, sent_to
from resilience.clients.portability import portable
from resilience.clients.stainless.call import SdkCall
from resilience.clients.stainless.replies import SdkReplies
from resilience.clients.stainless.responses import presented
from resilience.clients.stainless.translation import TRANSLATIONS, Translation
from resilience.core.errors import UnsuitableTargetError
from resilience.core.failure import Failure
from resilience.core.route import Source, Target
from resilience.core.stream import Stream


def bridged(call: SdkCall, target: Target) -> SdkCall:
    """The call for a target that its own client cannot reach. No key or header goes along."""
    wire = call.route.format
    if wire.name not in TRANSLATIONS:
        raise UnsuitableTargetError("requests to this endpoint are not translated")
    params, access = access_of(target, wire)
    request = portable({**call.request, **params}, call.model, target.model)
    route = route_for(BridgeRoute, wire, target.model, access, call.route.retries)
    return sent_to(call.replace(route=route, request=request, access=access), target.model)


class _Streamed(NamedTuple):
    stream: Any
    translation: Translation


class BridgeRoute(SdkReplies, LitellmRoute):
    async def exchange(self, call: SdkCall) -> Any:  # type: ignore[override]
        litellm = await ready(call.port)
        provider = provider_named(call.alias, call.access, fallback=True)
        translation = TRANSLATIONS[self.format.name](litellm, bare_name(call.alias), provider)
        # The target's own parameters are meant for it, so they need no translating.
        own = (call.target and call.target.params) or {}
        request = {k: v for k, v in call.request.items() if k not in own or k == "max_tokens"}
        request = translation.request(copied(request))
        request |= {k: v for k, v in call.request.items() if k in own and k not in request}
        function = function_for(litellm, translation.function, call.port)
        try:
            reply = await self.invoke(call, function, request)
        except Exception as error:
            if not _is_litellms(error):
                raise
            raise _in_own_terms(call, error) from error
        if call.stream:
            return _Streamed(reply, translation)
        return call.reply_from(translation.reply(reply))

    def source(self, call: SdkCall, reply: _Streamed) -> Source | None:  # type: ignore[override]
        if not call.stream:
            return None
        close = reply.stream.aclose if call.port.is_async else reply.stream.close
        return _Events(call, reply), close

    def present(self, call: SdkCall, reply: Any, stream: Stream) -> Any:  # type: ignore[override]
        return presented(call.reply_from(None), stream, call.port.is_async)

    def failure(self, error: Exception | Mapping[str, Any]) -> Failure:
        cause = getattr(error, "__cause__", None)
        return classify(cause) if _is_litellms(cause) else super().failure(error)

    def retarget(self, call: Any, target: Target) -> Any:
        return bridged(call, target)


class _Events:
    """litellm's stream, in the events of the caller's SDK."""

    def __init__(self, call: SdkCall, reply: _Streamed) -> None:
        self._call, self._translation = call, reply.translation
        self._events = reply.translation.events(reply.stream)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self._typed(next(self._events))
        except Exception as error:
            if not _is_litellms(error):
                raise
            raise _in_own_terms(self._call, error) from error

    async def __anext__(self) -> Any:
        try:
            return self._typed(await anext(self._events))
        except Exception as error:
            if not _is_litellms(error):
                raise
            raise _in_own_terms(self._call, error) from error

    def _typed(self, event: Any) -> Any:
        return self._call.chunk_from(self._translation.event(event))


def _is_litellms(error: object) -> TypeGuard[Exception]:
    return type(error).__module__.startswith("litellm.")


def _in_own_terms(call: SdkCall, error: Exception) -> Any:
    """litellm's error as the caller's SDK would raise it, so that its handlers still catch it."""
    failure, client = classify(error), call.client
    sdk = sys.modules["anthropic" if call.route.format is MESSAGES else "openai"]
    status = failure.status if failure.status and failure.status >= 400 else None
    if status is None and failure.kind in ("timeout", "connection"):
        kind = sdk.APITimeoutError if failure.kind == "timeout" else sdk.APIConnectionError
        return kind(request=call.response(200, None).request)
    details = {"message": str(error), "type": failure.code, "code": failure.code}
    response = call.response(status or getattr(error, "status_code", 500), {"error": details})
    if failure.retry_after is not None:
        response.headers["retry-after"] = str(failure.retry_after)
    return client._make_status_error_from_response(response)
