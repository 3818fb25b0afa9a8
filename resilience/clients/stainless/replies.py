"""Reads, stores and rebuilds the replies of openai and anthropic, whoever really sent them."""

import json
from array import array
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

from resilience.clients.adapter import ClientRoute
from resilience.clients.rejections import request_id
from resilience.clients.stainless.parsing import parse_failure
from resilience.clients.stainless.responses import is_raw
from resilience.core.failure import Failure
from resilience.core.format import Reading

# What `parse` adds to a reply.
_EACH: Final = "__all__"
_PARSED: Final[Any] = {
    "choices": {
        _EACH: {
            "message": {"parsed": True, "tool_calls": {_EACH: {"function": {"parsed_arguments"}}}}
        }
    },
    "output": {_EACH: {"parsed_arguments": True, "content": {_EACH: {"parsed"}}}},
    "content": {_EACH: {"parsed_output"}},
}


class SdkReplies(ClientRoute):
    def read(self, call: Any, reply: Any) -> Reading:
        if is_raw(reply) and self.priced:
            reading = self.format.read(_json(reply))
            reading.request_id = request_id(reply.http_response.headers) or reading.request_id
        else:
            reading = self.format.read(reply)
        if reading.usage is None and call.request.get("background"):
            # The model has yet to run, so all that it may cost stays counted.
            call.record.attempts[-1].outcome_unknown = True
        return reading

    def parsed(self, reply: Any) -> Any:
        if not (is_raw(reply) and self.priced):
            return reply
        parsed = reply._parse()
        with suppress(Exception):  # The caller meets this error when it parses the reply itself.
            parsed = reply._options.post_parser(parsed)
        return parsed

    def failure(self, error: Exception | Mapping[str, Any]) -> Failure:
        return parse_failure(error) or super().failure(error)

    def dump(self, call: Any, reply: Any) -> Any:
        """The reply as its server sent it."""
        if not self.priced:
            return None
        if is_raw(reply):
            return _json(reply)
        if not hasattr(reply, "model_dump"):
            return None
        body = reply.model_dump(
            mode="json", by_alias=True, exclude_unset=True, exclude=_PARSED, warnings=False
        )
        if call.request.get("encoding_format") == "base64":
            for item in body.get("data") or ():
                if isinstance(item.get("embedding"), list):
                    item["embedding"] = b64encode(array("f", item["embedding"])).decode()
        return body

    def load(self, call: Any, dumped: Any) -> Any:
        return call.reply_from(dumped)

    def dump_chunk(self, call: Any, chunk: Any) -> Any:
        return chunk.to_dict(mode="json", warnings=False)

    def load_stream(self, call: Any, dumped: list[Any]) -> tuple[Any, list[Any]]:
        return call.reply_from(None), [call.chunk_from(each) for each in dumped]


def _json(reply: Any) -> Any:
    try:
        return json.loads(reply.http_response.content)
    except ValueError:
        return None
