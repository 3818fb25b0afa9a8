"""Where a provider reports no usage, litellm must neither lose the reply nor make a count up."""

import sys
from functools import cache
from types import ModuleType
from typing import Any, Self

import wrapt

from resilience.clients.formats.openai_chat import GUESSED
from resilience.core.importing import when_imported
from resilience.core.watch import is_sending


@cache
def tolerate_bad_usage() -> None:
    """These hooks change nothing outside a request that a stack is sending."""
    when_imported("litellm.llms.anthropic.chat.transformation", _hook_anthropic)
    when_imported("litellm.llms.vertex_ai.gemini.vertex_and_google_ai_studio_gemini", _hook_gemini)


def _hook_anthropic(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "AnthropicConfig.transform_parsed_response", _with_usage)


def _hook_gemini(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "VertexGeminiConfig._calculate_usage", _usage_or_zeros)


def _with_usage(transform: Any, _: Any, args: Any, kwargs: Any) -> Any:
    body = args[0] if args else kwargs.get("completion_response")
    if is_sending() and isinstance(body, dict) and not isinstance(body.get("usage"), dict):
        body["usage"] = {}
    return transform(*args, **kwargs)


def _usage_or_zeros(calculate: Any, _: Any, args: Any, kwargs: Any) -> Any:
    try:
        return calculate(*args, **kwargs)
    except (AttributeError, TypeError, ValueError):
        if not is_sending():
            raise
        return sys.modules["litellm"].Usage(0, 0, 0)


def usage_was_reported(stream: Any) -> bool:
    """If not, litellm counts a stream's tokens itself."""
    usages = [usage for each in stream.chunks if (usage := getattr(each, "usage", None))]
    return any(u.prompt_tokens for u in usages) and any(u.total_tokens for u in usages[-1:])


class WithoutGuesses:
    """A stream without the "stop" that litellm gives one which ended before anything came. Usage
    that litellm counted itself is left out too or, for a caller who asked for usage, marked."""

    def __init__(self, stream: Any, keep_usage: bool) -> None:
        self._stream = stream
        self._keep_usage = keep_usage
        self._started = False

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> Any:
        # Usage comes last. Asked for more, litellm would assemble the whole reply a second time.
        while not self._stream.sent_stream_usage:
            if not self._is_a_guess(chunk := next(self._stream)):
                return chunk
        raise StopIteration

    async def __anext__(self) -> Any:
        while self._is_a_guess(chunk := await anext(self._stream)):
            pass
        return chunk

    def _is_a_guess(self, chunk: Any) -> bool:
        stream = self._stream
        if not chunk.choices:
            if not getattr(chunk, "usage", None) or usage_was_reported(stream):
                return False
            chunk._hidden_params[GUESSED] = True
            return not (self._keep_usage and self._started)
        if not self._started and chunk.choices[0].finish_reason:
            return not (stream.received_finish_reason or stream.intermittent_finish_reason)
        self._started = True
        return False
