"""The one table of what a provider's error reply means: its status, body and headers."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from math import inf
from time import time
from typing import Any, Final

from resilience.core.failure import Failure

# Codes are compared in lower case: Bedrock spells them two ways. litellm's classes count as codes.
_KIND_OF_CODE: Final = {
    code: kind
    for kind, codes in {
        "billing": "insufficient_quota credit_balance_exhausted billing_not_active billing_error "
        "billing_hard_limit_reached organization_spend_limit_exceeded project_spend_limit_exceeded "
        "api_key_spend_limit_exceeded organization_usage_limit_exceeded "
        "enforced_spend_limit_reached contract_spend_limit_reached",
        "context_length": "context_length_exceeded contextwindowexceedederror",
        "content_filter": "content_filter content_policy_violation contentpolicyviolationerror",
        "auth": "api_key_invalid invalid_api_key",
        "not_found": "model_not_found model_decommissioned",
        "quota": "servicequotaexceededexception",
        "server": "modelnotreadyexception modelerrorexception modelstreamerrorexception",
    }.items()
    for code in codes.split()
}
_KIND_OF_MESSAGE: Final = {
    "billing": re.compile(r"credit balance is too low|specified.{0,40}api usage limits"),
    "context_length": re.compile(
        r"(prompt|input) is too long|exceeds the maximum number of tokens|maximum context length"
    ),
    "not_found": re.compile(r"model identifier is invalid"),
}
_KIND_OF_STATUS: Final = {
    401: "auth",
    402: "billing",
    403: "auth",
    404: "not_found",
    408: "timeout",
    409: "conflict",
    429: "rate_limit",
}
# The status that an error inside a reply with status 200 stands for.
_STATUS_OF_CODE: Final = (
    (re.compile(r"rate_limit|throttl|slow_down|resource_exhausted|too_many_requests"), 429),
    (re.compile(r"authentication|unauthenticated|permission|accessdenied"), 401),
    (re.compile(r"^not_found|^resourcenotfound"), 404),
    (re.compile(r"timeout|deadline_exceeded"), 408),
    (re.compile(r"^(invalid|unsupported|validation|bad_?request)|too_large|image|_policy$"), 400),
)
_REQUEST_ID_HEADERS: Final = ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id")
# With no digits or hyphens, no key passes for a code.
_IDENTIFIER: Final = re.compile(r"[A-Za-z][A-Za-z_.]{0,63}")
_REQUEST_ID: Final = re.compile(r"[\w.:=-]{1,128}")
_MAX_MESSAGE: Final = 2000


def rejection(
    status: int | None, body: object, headers: Any, more_codes: Iterable[object] = ()
) -> Failure:
    """Understand an error reply. `status` is None or 200 for an error inside a success."""
    error = _error_object(body)
    details = _objects(error.get("details"))
    stated = [detail.get(name) for detail in details for name in ("error_code", "reason")]
    stated += [error.get(name) for name in ("error_code", "code", "type", "status")]
    code = next((c for c in stated if isinstance(c, str) and _IDENTIFIER.fullmatch(c)), None)
    codes = [each.lower() for each in (*stated, *more_codes) if isinstance(each, str)]
    meant = status if status and status >= 400 else _status_meant(error, codes[: len(stated)])
    kind = _kind(meant, codes, str(error.get("message"))[:_MAX_MESSAGE].lower(), details)
    headers = {str(name).lower(): value for name, value in headers.items()}
    return Failure(
        kind,
        status,
        code,
        retry_after=_retry_after(headers, details) if status != 200 else None,
        request_id=request_id(headers),
        maybe_billed=kind == "timeout",
        should_retry=_should_retry(headers, kind),
    )


def request_id(headers: Mapping[str, Any]) -> str | None:
    found = next((headers[name] for name in _REQUEST_ID_HEADERS if name in headers), None)
    return found if isinstance(found, str) and _REQUEST_ID.fullmatch(found) else None


def _error_object(body: object) -> Mapping[str, Any]:
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, Mapping) and body.get("error"):
        body = body["error"]
    return body if isinstance(body, Mapping) else {"message": body}


def _objects(value: object) -> list[Mapping[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, Mapping)]


def _status_meant(error: Mapping[str, Any], codes: list[str]) -> int:
    for name in ("code", "status_code"):
        if re.fullmatch(r"[45][0-9][0-9]", str(error.get(name))):
            return int(error[name])
    matches = (status for code in codes for words, status in _STATUS_OF_CODE if words.search(code))
    return next(matches, 500)


def _kind(status: int, codes: list[str], message: str, details: list[Mapping[str, Any]]) -> str:
    if kind := next((_KIND_OF_CODE[code] for code in codes if code in _KIND_OF_CODE), None):
        return kind
    if status == 400:
        return next(
            (k for k, words in _KIND_OF_MESSAGE.items() if words.search(message)), "invalid"
        )
    if status in (413, 429) and "rate_limit_exceeded" in codes and "request too large" in message:
        return "too_large"
    quotas = (each for detail in details for each in _objects(detail.get("violations")))
    if status == 429 and any("PerDay" in str(quota.get("quotaId")) for quota in quotas):
        return "daily_quota"
    return _KIND_OF_STATUS.get(status) or ("server" if status >= 500 else "invalid")


def _should_retry(headers: Mapping[str, Any], kind: str) -> bool | None:
    if kind in ("billing", "too_large", "daily_quota"):  # waiting never helps these
        return None
    return {"true": True, "false": False}.get(str(headers.get("x-should-retry")))


def _retry_after(headers: Mapping[str, Any], details: list[Mapping[str, Any]]) -> float | None:
    hints = [
        (headers.get("retry-after-ms"), 0.001),
        (headers.get("retry-after"), 1.0),
        (headers.get("x-amz-retry-after"), 0.001),
        *((str(detail.get("retryDelay")).removesuffix("s"), 1.0) for detail in details),
    ]
    for hint, unit in hints:
        with suppress(TypeError, ValueError):
            if 0 <= (seconds := float(hint) * unit) < inf:  # type: ignore[arg-type]
                return seconds
    with suppress(TypeError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time(), 0.0)
    return None
