"""Understands the errors of any SDK or HTTP library by their shape, so that none is imported."""

import errno
import re
from collections.abc import Iterator, Mapping
from traceback import walk_tb
from typing import Any, Final

from resilience.clients.rejections import rejection
from resilience.core.errors import StreamInterruptedError
from resilience.core.failure import Failure, causes

_NETWORK_LIBRARIES: Final = {
    *("aiohttp", "botocore", "builtins", "google", "http", "httpcore", "httpcore2", "httpx"),
    *("httpx2", "requests", "socket", "ssl", "urllib", "urllib3"),
}
# Their errors carry the status that the user's own server will send, not a provider's.
_WEB_FRAMEWORKS: Final = {
    "django",
    "fastapi",
    "litestar",
    "rest_framework",
    "starlette",
    "werkzeug",
}

_MISUSE: Final = {"InvalidURL", "LocalProtocolError", "UnsupportedProtocol"}
_NEVER_LEFT: Final = {
    *("ClientConnectorError", "ConnectError", "ConnectTimeout", "ConnectTimeoutError"),
    *("ConnectionRefusedError", "ConnectionTimeoutError", "EndpointConnectionError"),
    *("NewConnectionError", "PoolTimeout", "ProxyConnectionError", "ProxyError"),
    *("SSLCertVerificationError", "gaierror"),
}
_LEFT: Final = {
    *("ChunkedEncodingError", "ClientPayloadError", "ConnectionClosedError", "DecodingError"),
    *("ConnectionResetError", "IncompleteRead", "ProtocolError", "ReadError", "ReadTimeout"),
    *("ReadTimeoutError", "ServerDisconnectedError", "SocketTimeoutError", "WriteError"),
    *("WriteTimeout", "IncompleteReadError", "ResponseStreamingError"),
}
_TIMEOUTS: Final = {
    *("APITimeoutError", "ConnectTimeoutError", "ReadTimeoutError", "Timeout", "TimeoutError"),
    "TimeoutException",
}
_NETWORK: Final = {
    *("APIConnectionError", "ClientConnectionError", "ConnectionError", "MaxRetryError"),
    *("NetworkError", "SSLError", "TransportError", "URLError"),
    *_NEVER_LEFT,
    *_LEFT,
    *_TIMEOUTS,
}
_UNPARSED: Final = {
    *("APIResponseValidationError", "ContentFilterFinishReasonError", "LengthFinishReasonError"),
}
_UNREAD: Final = ("converting to valid response", "Invalid response object")
_LOST: Final = "upstream network error"
_BUILDS_A_REQUEST: Final = re.compile(r"transform\w*_request")
_UNREACHABLE: Final = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}


def classify(error: BaseException | Mapping[str, Any]) -> Failure:
    """Understand an exception, or the error object in a reply with status 200."""
    if isinstance(error, Mapping):
        return rejection(None, error, {})
    if _litellm_could_not_build(error):
        return Failure("invalid")
    for link in _wrapped_errors(error):
        if failure := _understand(link):
            return failure
    return Failure("invalid")


def _wrapped_errors(error: BaseException) -> Iterator[BaseException]:
    """The errors that may speak for this one, the most trustworthy first."""
    for link in causes(error):
        if _package(type(link)) == "litellm":
            # litellm rewrites statuses and drops headers, so the error behind its own is better.
            yield from (each for each in causes(link) if _is_from_the_wire(each))
            link = getattr(link, "original_exception", None) or link
        yield link
        # An error that merely happened while another was handled is a fault of its own.
        if link.__cause__ is None:
            return


def _is_from_the_wire(error: BaseException) -> bool:
    names = _names(type(error))
    is_http = bool(names & _NETWORK) or "APIError" in names or "HTTPStatusError" in names
    ours = _package(type(error)) != "litellm" or type(error).__name__ == "MaskedHTTPStatusError"
    return is_http and ours


def _understand(error: BaseException) -> Failure | None:
    names = _names(type(error))
    interrupted = isinstance(error, StreamInterruptedError) and error.__cause__ is None
    if interrupted or _litellm_lost_the_reply(error):
        return Failure("connection", maybe_billed=True)
    if names & _UNPARSED or _litellm_could_not_read(error):
        return Failure("parse", maybe_billed=True)
    if names & _MISUSE:
        return Failure("invalid")
    # urllib's HTTPError is a URLError too.
    is_network = bool(names & _NETWORK) and "HTTPError" not in type(error).__name__
    if is_network or (isinstance(error, OSError) and error.errno in _UNREACHABLE):
        failure: Failure | None = _network_failure(error)
    else:
        failure = _reply_failure(error, names)
    if failure is not None:
        failure.requests += _retries_taken(error)
    return failure


def _litellm_could_not_read(error: BaseException) -> bool:
    return _package(type(error)) == "litellm" and any(each in str(error) for each in _UNREAD)


def _litellm_could_not_build(error: BaseException) -> bool:
    """litellm reports any fault in making up a request as a failure of the provider's."""
    links = list(causes(error)) if _package(type(error)) == "litellm" else []
    places = [at.f_code.co_qualname for link in links for at, _ in walk_tb(link.__traceback__)]
    if any(place.startswith("BedrockImageProcessor.") for place in places):  # It fetches links.
        return True
    return (
        "APIConnectionError" in _names(type(error))
        and any(map(_BUILDS_A_REQUEST.search, places))
        and not any(map(_is_from_the_wire, links))
    )


def _litellm_lost_the_reply(error: BaseException) -> bool:
    """Its Rust client has only words for this, and litellm then calls it status 500."""
    return _package(type(error)) == "litellm" and str(error.__context__).startswith(_LOST)


def litellm_would_not_send(error: BaseException) -> bool:
    """Whether litellm itself found fault with the request, and no provider did."""
    return _litellm_could_not_build(error) or (
        _package(type(error)) == "litellm"
        and getattr(error, "status_code", None) == 400
        and not _litellm_could_not_read(error)
        and not any(map(_is_from_the_wire, causes(error)))
    )


def _network_failure(error: BaseException) -> Failure:
    timed_out, left = False, True
    for link in causes(error):
        reason = getattr(link, "reason", None) if "URLError" in _names(type(link)) else None
        names = _names(type(reason if isinstance(reason, OSError) else link))
        # urllib3 derives a refused connection from its timeouts.
        timed_out |= bool(names & _TIMEOUTS) and "NewConnectionError" not in names
        if names & _MISUSE:
            return Failure("invalid")
        if names & _NEVER_LEFT or getattr(link, "errno", None) in _UNREACHABLE:
            left = False
            break
        if names & _LEFT:
            break
    return Failure("timeout" if timed_out else "connection", maybe_billed=left)


def _reply_failure(error: BaseException, names: frozenset[str]) -> Failure | None:
    """The failure that a provider's reply stands for, if the error carries one."""
    if _package(type(error)) in _WEB_FRAMEWORKS:
        return None
    response = getattr(error, "response", None)
    if "ClientError" in names and isinstance(response, Mapping):  # botocore
        about, details = response.get("ResponseMetadata", {}), response.get("Error", {})
        body = {"code": details.get("Code"), "message": details.get("Message")}
        return rejection(about.get("HTTPStatusCode"), body, about.get("HTTPHeaders", {}))
    status = _status(error, response)
    if status is None and not ("APIError" in names and hasattr(error, "body")):
        return None
    if status is not None and status < 400 and "APIError" not in names:
        return None
    headers = (
        getattr(error, "litellm_response_headers", None)
        or getattr(response, "headers", None)
        or getattr(error, "headers", None)
    )
    codes = (getattr(error, "error_code", None), type(error).__name__)
    return rejection(status, _body(error, response), headers or {}, codes)


def _status(error: BaseException, response: object) -> int | None:
    found = [getattr(error, "status_code", None), getattr(response, "status_code", None)]
    if _package(type(error)) in _NETWORK_LIBRARIES:
        # Google's `code` comes first: in a stream, its response has status 200.
        found = [getattr(error, "status" if hasattr(error, "history") else "code", None), *found]
    return next((int(each) for each in found if isinstance(each, int) and 100 <= each < 600), None)


def _body(error: BaseException, response: Any) -> object:
    if body := getattr(error, "body", None) or getattr(error, "details", None):
        return body
    try:
        return response.json()
    except Exception:  # There is no response, it was never read, or it is not JSON.
        return str(error)


def _retries_taken(error: BaseException) -> int:
    """The retries that an SDK made before it raised this."""
    try:
        response = getattr(error, "response", None)
        if isinstance(response, Mapping):
            return int(response["ResponseMetadata"]["RetryAttempts"])
        return int(error.request.headers["x-stainless-retry-count"])  # type: ignore[attr-defined]
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return 0


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _names(kind: type) -> frozenset[str]:
    """The names of a class and its bases. A database's ConnectionError is not a provider's."""
    return frozenset(
        base.__name__
        for base in kind.__mro__
        if _package(base) in _NETWORK_LIBRARIES
        or base.__name__.startswith("API")
        or base.__name__ in _UNPARSED
    )
