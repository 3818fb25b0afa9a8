"""A request of openai or anthropic, on its way through the layers."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any, Final, get_args

from resilience.clients.adapter import ClientCall
from resilience.clients.stainless.parsing import tagging_errors
from resilience.core.port import drive

_RAW_HEADER: Final = "X-Stainless-Raw-Response"
_EACH_ATTEMPT: Final = {"max_retries": 0, "extra_json": None}  # `extra_json` is in the request
_set: Final = object.__setattr__


class SdkCall(ClientCall):
    cast_to: Any
    how: Mapping[str, Any]
    """The `stream` and `stream_cls` that the SDK passed."""

    def attempt_options(self) -> Any:
        """The SDK's options for one attempt. It changes them, so each gets a copy."""
        # pydantic's own copying and assignment would take a third of an adapter's time.
        original = self.options
        options = object.__new__(type(original))
        fields = original.__dict__ | _EACH_ATTEMPT
        _set(options, "__dict__", fields)
        _set(options, "__pydantic_fields_set__", set(original.__pydantic_fields_set__))
        _set(options, "__pydantic_extra__", None)
        _set(options, "__pydantic_private__", None)
        if parser := fields["post_parser"]:
            fields["post_parser"] = partial(tagging_errors, self.route.format, parser)
        return options

    def response(self, status: int, body: Any) -> Any:
        """An HTTP response that no server sent, of the client's own HTTP library."""
        raw = (self.options.headers or {}).get(_RAW_HEADER)
        request = self.client._client.build_request(
            "POST", str(self.client.base_url), headers={_RAW_HEADER: raw} if raw else {}
        )
        http = sys.modules[type(request).__module__.partition(".")[0]]
        kind = "text/event-stream" if body is None else "application/json"
        return http.Response(status, json=body, headers={"content-type": kind}, request=request)

    def chunk_from(self, data: Any) -> Any:
        """What the SDK would make of this event in a stream."""
        (kind,) = get_args(self.how["stream_cls"])
        return self.client._process_response_data(data=data, cast_to=kind, response=None)

    def reply_from(self, body: Any) -> Any:
        """What the SDK would return had its server sent this JSON, or for None, a stream."""
        options = self.attempt_options()
        reply = self.client._process_response(
            cast_to=self.client._maybe_override_cast_to(self.cast_to, options),
            options=options,
            response=self.response(200, body),
            stream=body is None,
            stream_cls=self.how.get("stream_cls"),
        )
        # The response is in memory, so an async client has nothing to wait for.
        return drive(reply) if self.port.is_async else reply
