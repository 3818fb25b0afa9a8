"""A chat service with a stack around its calls: /chat?tenant=acme[&stream=1], and /metrics."""

import os
from urllib.parse import parse_qsl

from openai import APIError, OpenAI

from resilience import (
    Breaker,
    Budget,
    BudgetExceededError,
    Fallback,
    RateLimit,
    RateLimitExceededError,
    ResilienceError,
    Retry,
    Slack,
    Stack,
    Timeout,
    context,
    metrics_wsgi_app,
)

slack_url = os.environ.get("SLACK_WEBHOOK_URL")
stack = Stack(  # RESILIENCE_STORE names the store.
    Timeout(total=20),
    Fallback("gpt-4o-mini"),
    Retry(attempts=2, base=0.05),
    Breaker(errors=5, cooldown=15),
    RateLimit(rpm=600, concurrent=2),
    Budget(daily=100, monthly=2000),
    Budget(daily=5, per="tenant", enforcement="soft"),
    alerts=[Slack(slack_url)] if slack_url else [],
)
client = stack.wrap(OpenAI())
metrics = metrics_wsgi_app()


def chat(model, stream):
    messages = [{"role": "user", "content": "Say something."}]
    reply = client.chat.completions.create(
        model=model, messages=messages, max_tokens=200, stream=stream
    )
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
    return reply.choices[0].message.content


def application(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        return metrics(environ, start_response)
    status, text = "404 Not Found", "Try /chat?tenant=acme or /metrics."
    if environ["PATH_INFO"] == "/chat":
        query = dict(parse_qsl(environ["QUERY_STRING"]))
        try:
            with context(tenant=query.get("tenant", "anonymous")[:64]):
                status, text = "200 OK", chat(query.get("model", "gpt-4o")[:64], "stream" in query)
        except BudgetExceededError:
            status, text = "402 Payment Required", "The budget is spent."
        except RateLimitExceededError:
            status, text = "429 Too Many Requests", "Try again soon."
        except (ResilienceError, APIError):
            status, text = "503 Service Unavailable", "No model could answer."
    start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
    return [text.encode()]
