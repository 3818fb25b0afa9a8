"""Each real SDK and endpoint behind one shape: `drive(client, heard, stream, cap)`."""

import json
from dataclasses import dataclass, field

import anthropic
import openai

MESSAGES = [{"role": "user", "content": "hi"}]
TIMEOUT = 0.3


@dataclass
class Heard:
    """Filled in as the reply arrives, so that it can be read after a failure too."""

    pieces: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    finish: str | None = None
    tokens: tuple | None = None

    @property
    def text(self):
        return "".join(self.pieces)


def chat(client, heard, stream, cap):
    request = {"model": "m", "messages": MESSAGES, "max_completion_tokens": cap}
    if stream:
        options = {"include_usage": True}
        with client.chat.completions.stream(**request, stream_options=options) as events:
            for event in events:
                if event.type == "content.delta" and event.delta:
                    heard.pieces.append(event.delta)
            reply = events.current_completion_snapshot
    else:
        reply = client.chat.completions.create(**request)
        heard.pieces.append(reply.choices[0].message.content or "")
    calls = reply.choices[0].message.tool_calls or []
    heard.tools = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    heard.finish = reply.choices[0].finish_reason
    heard.tokens = reply.usage and (reply.usage.prompt_tokens, reply.usage.completion_tokens)


def completions(client, heard, stream, cap):
    request = {"model": "m", "prompt": "hi", "max_tokens": cap}
    if stream:
        options = {"include_usage": True}
        replies = client.completions.create(**request, stream=True, stream_options=options)
    else:
        replies = [client.completions.create(**request)]
    for reply in replies:
        for choice in reply.choices:
            heard.pieces += filter(None, [choice.text])
            heard.finish = choice.finish_reason
        heard.tokens = reply.usage and (reply.usage.prompt_tokens, reply.usage.completion_tokens)


def responses(client, heard, stream, cap):
    request = {"model": "m", "input": "hi", "max_output_tokens": cap}
    reply = None
    if stream:
        with client.responses.stream(**request) as events:
            for event in events:
                if event.type == "response.output_text.delta":
                    heard.pieces.append(event.delta)
                elif event.type == "error":
                    raise RuntimeError(event.message)
                elif event.type in ("response.completed", "response.incomplete"):
                    reply = event.response
    else:
        reply = client.responses.create(**request)
        heard.pieces.append(reply.output_text)
    if reply:
        calls = [item for item in reply.output if item.type == "function_call"]
        heard.tools = [(call.name, json.loads(call.arguments)) for call in calls]
        heard.finish = reply.incomplete_details.reason if reply.incomplete_details else reply.status
        heard.tokens = reply.usage and (reply.usage.input_tokens, reply.usage.output_tokens)


def messages(client, heard, stream, cap):
    request = {"model": "m", "messages": MESSAGES, "max_tokens": cap}
    if stream:
        with client.messages.stream(**request) as events:
            for piece in events.text_stream:
                heard.pieces.append(piece)
            reply = events.get_final_message()
    else:
        reply = client.messages.create(**request)
        heard.pieces += [block.text for block in reply.content if block.type == "text"]
    heard.tools = [(use.name, use.input) for use in reply.content if use.type == "tool_use"]
    heard.finish = reply.stop_reason
    if usage := reply.usage:
        cache = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        heard.tokens = (usage.input_tokens + cache, usage.output_tokens)


def gemini(client, heard, stream, cap):
    config = {"max_output_tokens": cap, "automatic_function_calling": {"disable": True}}
    request = {"model": "m", "contents": "hi", "config": config}
    models = client.models
    for reply in (
        models.generate_content_stream(**request)
        if stream
        else [models.generate_content(**request)]
    ):
        heard.pieces += [part.text for part in reply.parts if part.text]
        heard.tools += [(call.name, call.args) for call in reply.function_calls or []]
        heard.finish = reply.candidates[0].finish_reason
        if usage := reply.usage_metadata:
            output = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
            heard.tokens = (usage.prompt_token_count, output)


def converse(client, heard, stream, cap):
    request = {
        "modelId": "m",
        "messages": [{"role": "user", "content": [{"text": "hi"}]}],
        "inferenceConfig": {"maxTokens": cap},
    }
    if stream:
        reply = {}
        for event in client.converse_stream(**request)["stream"]:
            [fields] = event.values()
            delta = fields.get("delta", {})
            if "start" in fields:
                name = fields["start"]["toolUse"]["name"]
            elif "text" in delta:
                heard.pieces.append(delta["text"])
            elif "toolUse" in delta:
                heard.tools.append((name, json.loads(delta["toolUse"]["input"])))
            reply |= fields
    else:
        reply = client.converse(**request)
        blocks = reply["output"]["message"]["content"]
        heard.pieces += [block["text"] for block in blocks if "text" in block]
        uses = [block["toolUse"] for block in blocks if "toolUse" in block]
        heard.tools = [(use["name"], use["input"]) for use in uses]
    heard.finish = reply.get("stopReason")
    if usage := reply.get("usage"):
        cache = usage["cacheReadInputTokens"] + usage["cacheWriteInputTokens"]
        heard.tokens = (usage["inputTokens"] + cache, usage["outputTokens"])


def build(name, provider):
    """A client without retries and with a short timeout, and the function that drives it."""
    quick = {"max_retries": 0, "timeout": TIMEOUT}
    match name:
        case "chat" | "completions" | "responses":
            drivers = {"chat": chat, "completions": completions, "responses": responses}
            return provider.openai(**quick), drivers[name]
        case "azure":
            where = {"azure_endpoint": provider.url, "api_version": "2024-10-21"}
            return openai.AzureOpenAI(api_key="k", **where, **quick), chat
        case "anthropic":
            return provider.anthropic(**quick), messages
        case "anthropic-vertex":
            where = {"base_url": provider.url, "region": "global", "project_id": "p"}
            return anthropic.AnthropicVertex(access_token="k", **where, **quick), messages
        case "anthropic-bedrock":
            keys = {"aws_access_key": "k", "aws_secret_key": "k", "aws_region": "us-east-1"}
            return anthropic.AnthropicBedrock(base_url=provider.url, **keys, **quick), messages
        case "gemini":
            return provider.google(timeout=int(TIMEOUT * 1000)), gemini
        case "bedrock":
            retries = {"total_max_attempts": 1}
            return provider.bedrock(retries=retries, read_timeout=TIMEOUT), converse
