"""Every protocol and every fault, as the real SDKs see them."""

import re
import time
from threading import Timer

import pytest

from resilience.testing import FakeProvider, Reply, ToolCall
from tests.testing import clients

# The finish reasons that each gives for a full reply and for one cut by its cap.
FINISH = {
    "chat": ("stop", "length"),
    "azure": ("stop", "length"),
    "completions": ("stop", "length"),
    "responses": ("completed", "max_output_tokens"),
    "anthropic": ("end_turn", "max_tokens"),
    "anthropic-vertex": ("end_turn", "max_tokens"),
    "anthropic-bedrock": ("end_turn", "max_tokens"),
    "gemini": ("STOP", "MAX_TOKENS"),
    "bedrock": ("end_turn", "max_tokens"),
}
# The SDK warns of legacy completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def only(*names):
    return pytest.mark.parametrize("sdk", names, indirect=True)


class Sdk:
    def __init__(self, name, provider):
        self.name, self.provider = name, provider
        self.client, self._drive = clients.build(name, provider)

    def ask(self, reply, stream, cap=1000):
        self.provider.reset()
        self.provider.always(reply)
        self.heard = clients.Heard()
        self._drive(self.client, self.heard, stream, cap)
        return self.heard

    def failure(self, reply, stream):
        """The error's causes, by class and text."""
        with pytest.raises(Exception) as caught:  # each SDK has classes of its own
            self.ask(reply, stream)
        self.provider.wait_until_idle()
        assert self.provider.count("m") == 1
        error, causes = caught.value, []
        while error:
            causes.append(f"{type(error).__name__}: {error}")
            error = error.__cause__ or error.__context__
        return "\n".join(causes)


@pytest.fixture(scope="module", params=FINISH)
def sdk(request):
    with FakeProvider() as provider:
        sdk = Sdk(request.param, provider)
        yield sdk
        sdk.client.close()


@both_ways
def test_text_and_usage_arrive(sdk, stream):
    parts = {"cached_tokens": 60, "cache_write_tokens": 10, "reasoning_tokens": 5}
    reply = Reply(text="Grüße, 世界\n!", chunks=3, input_tokens=100, output_tokens=20, **parts)
    heard = sdk.ask(reply, stream)
    assert heard.text == "Grüße, 世界\n!"
    assert len(heard.pieces) == (3 if stream else 1)
    assert (heard.finish, heard.tokens) == (FINISH[sdk.name][0], (100, 20))
    [request] = sdk.provider.requests
    assert (request.model, request.stream, request.billed) == ("m", stream, True)
    assert request.usage.total_tokens == 120
    assert sdk.provider.open_responses == 0


@both_ways
def test_output_is_cut_to_the_cap(sdk, stream):
    heard = sdk.ask(Reply(chunks=10), stream, cap=3)
    assert heard.text == "word0 word1 word2 "
    assert (heard.finish, heard.tokens) == (FINISH[sdk.name][1], (10, 3))
    assert sdk.provider.billed_usage().output_tokens == 3


@only("chat", "responses", "anthropic", "anthropic-bedrock", "gemini", "bedrock")
@both_ways
@pytest.mark.parametrize("text", [None, "Let me look."])
def test_tool_calls_arrive(sdk, stream, text):
    calls = [ToolCall("weather", {"city": "Oslo"}), ToolCall("time", {"zone": "CET"})]
    heard = sdk.ask(Reply(text=text, tool_calls=calls), stream)
    assert heard.tools == [("weather", {"city": "Oslo"}), ("time", {"zone": "CET"})]
    assert heard.text == (text or "")


@only("chat", "responses", "anthropic", "gemini", "bedrock")
def test_usage_can_be_left_out(sdk):
    assert sdk.ask(Reply(usage=None), stream=False).tokens is None
    assert sdk.provider.billed_usage().total_tokens == 15


@both_ways
@pytest.mark.parametrize("status", [400, 429, 503])
def test_error_status_is_raised_and_free(sdk, stream, status):
    assert "no luck" in sdk.failure(Reply(status=status, error_message="no luck"), stream)
    assert sdk.provider.billed() == 0


@both_ways
def test_reset_is_a_connection_error(sdk, stream):
    assert "reset by peer" in sdk.failure(Reply(reset=True), stream)
    assert sdk.provider.billed() == 0


@pytest.mark.parametrize("after", [0, 2])
def test_cut_stream_fails_after_its_chunks(sdk, after):
    assert "ProtocolError" in sdk.failure(Reply(cut_after=after), stream=True)
    assert len(sdk.heard.pieces) == after


def test_cut_plain_reply_fails(sdk):
    assert re.search("ProtocolError|IncompleteRead", sdk.failure(Reply(cut_after=1), stream=False))


@pytest.mark.parametrize("after", [0, 2])
def test_error_event_follows_its_chunks(sdk, after):
    assert "no luck" in sdk.failure(Reply(error_after=after, error_message="no luck"), stream=True)
    assert len(sdk.heard.pieces) == after
    assert sdk.provider.billed() == (after > 0)


def test_early_end_is_silent(sdk):
    heard = sdk.ask(Reply(end_after=2), stream=True)
    assert (heard.text, heard.finish) == ("Hello from ", None)


@only("chat", "responses", "anthropic", "gemini", "bedrock")
def test_stalled_stream_times_out_after_its_chunks(sdk):
    assert "timeout" in sdk.failure(Reply(stall_after=2), stream=True).lower()
    assert len(sdk.heard.pieces) == 2


@only("chat", "bedrock")
@pytest.mark.parametrize("reply", [Reply(hang=True), Reply(stall_after=0), Reply(delay=60)])
def test_silent_plain_reply_times_out(sdk, reply):
    assert "timeout" in sdk.failure(reply, stream=False).lower()


@pytest.mark.parametrize(
    ("name", "stream"),
    [
        *[(name, True) for name in ("chat", "anthropic", "anthropic-bedrock", "gemini", "bedrock")],
        ("chat", False),
    ],
)
def test_keep_alives_outlast_the_read_timeout(provider, name, stream):
    sdk = Sdk(name, provider)
    closing = Timer(clients.TIMEOUT * 1.5, provider.close)
    started = time.monotonic()
    closing.start()
    failure = sdk.failure(Reply(stall_after=1, keep_alive=0.02), stream)
    assert time.monotonic() - started >= clients.TIMEOUT * 1.5
    assert "ProtocolError" in failure
    closing.join()
