"""One POST. It uses urllib because the other HTTP clients log each request's URL."""

import re
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException

from resilience.telemetry.alerts.destination import DeliveryError

LONGEST_RETRY_AFTER = 300

_is_error_code = re.compile(rb"[a-z_]{1,40}").fullmatch


class _KeepStatus(urllib.request.HTTPErrorProcessor):
    """Hands back every response as it is. A followed redirect would drop the body."""

    def http_response(self, request, response):  # type: ignore[no-untyped-def]
        return response

    https_response = http_response


def post(url: str, body: bytes, headers: Mapping[str, str], timeout: float) -> None:
    ours = {"Content-Type": "application/json", "User-Agent": "llm-resilience"}
    request = urllib.request.Request(url, body, {**ours, **headers})
    try:
        with urllib.request.build_opener(_KeepStatus).open(request, timeout=timeout) as response:
            status = response.status
            if 200 <= status < 300:
                return
            reply = response.read(64)
    except (OSError, HTTPException, ValueError) as error:
        # The error's own text may quote the URL.
        cause = getattr(error, "reason", None)
        name = type(cause if isinstance(cause, Exception) else error).__name__
        raise DeliveryError(f"no answer ({name})") from None
    # Slack answers with a code such as channel_is_archived. Other replies may quote the URL.
    code = f" {reply.decode()}" if _is_error_code(reply) and reply.decode() not in url else ""
    wait = response.headers.get("Retry-After", "")
    raise DeliveryError(
        f"HTTP {status}{code}",
        final=status < 500 and status not in (408, 429),
        retry_after=min(float(wait), LONGEST_RETRY_AFTER) if wait.isdecimal() else 0,
    )
