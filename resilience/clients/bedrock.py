"""Amazon Bedrock, through boto3's bedrock-runtime client."""

import json
from collections.abc import Mapping
from functools import lru_cache
from traceback import walk_tb
from types import ModuleType
from typing import Any, Final

import wrapt

from budgets.prices import bare_name
from resilience.clients.adapter import (
    UNPRICED,
    Adapter,
    ClientCall,
    ClientRoute,
    binding_of,
    is_from,
    is_seen,
    run,
)
from resilience.clients.formats.bedrock_converse import CONVERSE
from resilience.clients.streams import lookalike
from resilience.clients.targets import check_stays
from resilience.core.failure import Failure
from resilience.core.format import Format, Reading
from resilience.core.port import BLOCKING
from resilience.core.route import Source, Target
from resilience.core.stream import Stream
from resilience.core.watch import is_sending

_SERVICES: Final = ("bedrock-runtime", "bedrock-agent-runtime", "bedrock")
_FORMATS: Final = {
    "Converse": CONVERSE,
    "ConverseStream": CONVERSE,
    **dict.fromkeys(
        (
            *("InvokeModel", "InvokeModelWithResponseStream", "StartAsyncInvoke", "ApplyGuardrail"),
            # These belong to bedrock-agent-runtime and bedrock.
            *("InvokeAgent", "InvokeInlineAgent", "InvokeFlow", "Rerank", "RetrieveAndGenerate"),
            *("RetrieveAndGenerateStream", "CreateModelInvocationJob"),
            "CreateModelCustomizationJob",
        ),
        UNPRICED,
    ),
}
_DEFAULT_RETRIES: Final = {"legacy": 4}


class BedrockAdapter(Adapter):
    module = "botocore.client"

    def accepts(self, client: Any) -> bool:
        is_blocking = not is_from(client, "aiobotocore", "AioBaseClient")
        is_boto = is_blocking and is_from(client, "botocore", "BaseClient")
        return is_boto and client.meta.service_model.service_name == "bedrock-runtime"

    def hook(self, module: ModuleType) -> None:
        wrapt.wrap_function_wrapper(module, "BaseClient._make_api_call", _see)
        wrapt.wrap_function_wrapper("botocore.endpoint", "Endpoint._needs_retry", _needs_retry)


def _is_bedrock(client: Any) -> bool:
    return bool(client.meta.service_model.service_name in _SERVICES)


def _see(send: Any, client: Any, args: Any, kwargs: Any) -> Any:
    wire = _FORMATS.get(args[0]) if len(args) == 2 else None
    if wire is None or not is_seen(binding := binding_of(client)) or not _is_bedrock(client):
        return send(*args, **kwargs)
    operation, request = args
    model = request.get("modelId")
    model = model if model and isinstance(model, str) else operation
    call = ClientCall(
        _route_of(client, wire), model, request, BLOCKING, operation == "ConverseStream"
    )
    call.send, call.options = send, operation
    return run(call, binding)


def _needs_retry(decide: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """A client's retries are fixed when it is built, so they are stopped here."""
    if is_sending() and args[1].service_model.service_name in _SERVICES:
        return False
    return decide(*args, **kwargs)


def _route_of(client: Any, wire: Format) -> "BedrockRoute":
    settings = client.meta.config.retries or {}
    attempts = settings.get("total_max_attempts")
    retries = attempts - 1 if attempts else _DEFAULT_RETRIES.get(settings.get("mode", ""), 2)
    # Reading a role's `access_key` would fetch new credentials when they are due.
    held = getattr(client._request_signer._credentials, "__dict__", {})
    key = held.get("access_key") or held.get("_access_key") or ""
    return _route(wire, client.meta.endpoint_url, key, retries, "bedrock")


class BedrockRoute(ClientRoute):
    def send(self, call: ClientCall) -> Any:  # type: ignore[override]
        request = call.request
        if "modelId" in request and request["modelId"] != call.model != call.options:
            request = {**request, "modelId": bare_name(call.model)}
        return call.send(call.options, request)

    def read(self, call: ClientCall, reply: Any) -> Reading:  # type: ignore[override]
        reading = self.format.read(reply)
        reading.request_id = reply.get("ResponseMetadata", {}).get("RequestId")
        return reading

    def failure(self, error: Exception | Mapping[str, Any]) -> Failure:
        failure = super().failure(error)
        frames = (frame for frame, _ in walk_tb(getattr(error, "__traceback__", None)))
        unread = any(frame.f_globals.get("__name__") == "botocore.parsers" for frame in frames)
        return Failure("parse", maybe_billed=True) if unread and not failure.status else failure

    def source(self, call: ClientCall, reply: Any) -> Source | None:  # type: ignore[override]
        return (iter(reply["stream"]), reply["stream"].close) if call.stream else None

    def present(self, call: ClientCall, reply: Any, stream: Stream) -> Any:  # type: ignore[override]
        return {**reply, "stream": lookalike(reply["stream"], stream, is_async=False)}

    def retarget(self, call: ClientCall, target: Target) -> ClientCall:  # type: ignore[override]
        self.check_fallback(call, target)
        check_stays(target, self.provider, call.model, BEDROCK.accepts(target.client))
        call = call.replace(model=target.model, request={**call.request, **(target.params or {})})
        if (client := target.client) is None:
            return call
        BEDROCK.install()
        return call.replace(route=_route_of(client, self.format), send=client._make_api_call)

    def circumstances(self, call: ClientCall) -> Any:
        return [self.url, call.options]

    def dump(self, call: ClientCall, reply: Any) -> Any:  # type: ignore[override]
        try:
            return json.loads(json.dumps(reply))
        except TypeError:  # it holds bytes, such as an image's
            return None

    def load(self, call: ClientCall, dumped: Any) -> Any:  # type: ignore[override]
        return json.loads(json.dumps(dumped))


_route: Final = lru_cache(maxsize=1024)(BedrockRoute)
BEDROCK: Final = BedrockAdapter()
