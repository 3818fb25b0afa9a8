"""Real providers' replies, through the real SDKs: wrapped, they give what they give bare."""

import json

import pytest

from resilience import Retry, StreamInterruptedError, last_call
from resilience.testing import Reply
from tests.clients.formats.replay import FORMATS, Exchange, client_for
from tests.clients.formats.test_recordings import counts, stated_counts
from tests.shared import recordings


def send(client, exchange):
    """Send the recorded request as it is."""
    request, streamed = exchange.request, exchange.streamed
    asked = {"model": exchange.model, "extra_body": request}
    match exchange.api:
        case "anthropic":
            return client.beta.messages.create(**asked, messages=[], max_tokens=1, stream=streamed)
        case "bedrock":
            return client.converse(modelId=exchange.model, **request)
        case "gemini":
            models = client.models
            method = models.generate_content_stream if streamed else models.generate_content
            config = {"http_options": {"extra_body": request}}
            return method(model=exchange.model, contents="-", config=config)
        case "openai-embeddings":
            return client.embeddings.create(**asked, input="-")
        case "openai-responses":
            return client.responses.create(**asked, stream=streamed)
    return client.chat.completions.create(**asked, messages=[], stream=streamed)


def comparable(reply):
    if isinstance(reply, dict):
        return {name: value for name, value in reply.items() if name != "ResponseMetadata"}
    return type(reply), reply.model_dump(exclude={"sdk_http_response"}, warnings=False)


def outcome(client, exchange):
    seen = []
    try:
        reply = send(client, exchange)
        for each in reply if exchange.streamed else [reply]:
            seen.append(comparable(each))
    except Exception as error:
        seen.append(error)
    return seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("api", FORMATS)
def test_the_caller_gets_what_the_bare_sdk_gives(api, provider, make_local_stack, clock):
    bare = (
        provider.bedrock(parameter_validation=False)
        if api == "bedrock"
        else client_for(api, provider)
    )
    if hasattr(bare, "with_options"):
        bare = bare.with_options(max_retries=0)
    wrapped = make_local_stack(Retry(attempts=1), clock=clock).wrap(bare)
    for recorded in recordings(api):
        exchange = Exchange(**recorded)
        body = exchange.response
        provider.always(
            Reply(body=body, status=exchange.status, content_type=exchange.content_type)
        )
        clock.advance(3600)  # past any pause that a rejected key has caused

        expected, got = outcome(bare, exchange), outcome(wrapped, exchange)

        name = f"{exchange.model}: {json.dumps(body)[:200]}"
        if isinstance(expected[-1], Exception):
            assert isinstance(got.pop(), type(expected.pop())), name
            assert last_call().status == "error", name
            # What precedes an error is held back until there is content.
            assert got in (expected, []), name
        elif isinstance(got[-1], StreamInterruptedError):
            assert exchange.read(exchange.as_json()).error, name
        else:
            assert got == expected, name
            (attempt,) = last_call().attempts
            if stated := stated_counts(exchange):
                assert (counts(attempt.usage), attempt.cost_estimated) == (stated, False), name
