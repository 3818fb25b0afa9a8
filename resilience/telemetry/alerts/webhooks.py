"""Destinations that take an HTTP POST. The URL is a credential, so nothing here shows it."""

import base64
import hmac
import json
import re
import time
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import urlsplit

from pydantic import SecretStr, field_validator

from resilience.telemetry.alerts.alert import Alert
from resilience.telemetry.alerts.destination import Destination, fingerprint
from resilience.telemetry.alerts.transport import post

SLACK_TEXT_LIMIT = 3900

_is_url = re.compile(r"https?://[!-~]+").fullmatch
_is_header = re.compile(r"[A-Za-z0-9_-]+\n[ -~]*").fullmatch


def _revealed(value: Any) -> Any:
    return value.get_secret_value() if isinstance(value, SecretStr) else value


class _Posted(Destination):
    ATTEMPTS: ClassVar[int] = 60

    url: SecretStr

    @field_validator("url", mode="plain")
    @classmethod
    def _check_url(cls, given: Any) -> SecretStr:
        url = _revealed(given)
        if not isinstance(url, str) or not url.strip():
            raise ValueError("the URL is missing. Is its environment variable set?")
        url = url.strip()
        try:
            parts = urlsplit(url)
            valid = _is_url(url) and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ValueError(
                "the URL must start with https:// or http://, name a host, and have only ASCII "
                "and no spaces."
            )
        if parts.username is not None:
            raise ValueError("give a password in an Authorization header, not in the URL.")
        return SecretStr(url)

    @property
    def title(self) -> str:
        # Some services put the secret in the host name, so not even that is shown.
        return f"{type(self).__name__} {self.address()[:8]}"

    def address(self) -> str:
        return fingerprint(self.url.get_secret_value())

    def _post(self, body: bytes, headers: Mapping[str, str]) -> None:
        post(self.url.get_secret_value(), body, headers, self.timeout)


class Slack(_Posted):
    """A Slack incoming webhook."""

    PACE: ClassVar[float] = 1.0
    DIGEST_SIZE: ClassVar[int] = 1000

    def __init__(self, url: str | None = None, **options: Any) -> None:
        options["url"] = url
        super().__init__(**options)

    def send(self, alert: Alert) -> None:
        text = alert.text
        if len(text) > SLACK_TEXT_LIMIT:  # half a command is worse than none
            text = f"{alert.summary}\n{alert.advice}"[:SLACK_TEXT_LIMIT]
        text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        # With no markup, a label's asterisks and backticks stay as they are.
        plain = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
        self._post(json.dumps({"text": text, **plain}).encode(), {})


class Webhook(_Posted):
    """Any URL that takes JSON. Given a secret, it signs as Standard Webhooks does."""

    secret: SecretStr | None = None
    headers: Mapping[str, SecretStr] = {}

    def __init__(self, url: str | None = None, **options: Any) -> None:
        options["url"] = url
        super().__init__(**options)

    @field_validator("secret", mode="plain")
    @classmethod
    def _check_secret(cls, given: Any) -> SecretStr | None:
        secret = _revealed(given)
        if secret is None:
            return None
        if not isinstance(secret, str) or not _signing_key(secret):
            raise ValueError("secret must be text that is not empty.")
        return SecretStr(secret)

    @field_validator("headers", mode="plain")
    @classmethod
    def _check_headers(cls, given: Any) -> dict[str, SecretStr]:
        if not isinstance(given, Mapping) or not all(
            isinstance(name, str)
            and isinstance(_revealed(value), str)
            and _is_header(f"{name}\n{_revealed(value)}")
            for name, value in given.items()
        ):
            raise ValueError("headers must map names to values, each one line of ASCII text.")
        return {name: SecretStr(_revealed(value)) for name, value in given.items()}

    def send(self, alert: Alert) -> None:
        body = json.dumps(alert.to_dict()).encode()
        sent = str(int(time.time()))
        headers = {name: value.get_secret_value() for name, value in self.headers.items()}
        headers |= {"webhook-id": alert.id, "webhook-timestamp": sent}
        if self.secret is not None:
            key = _signing_key(self.secret.get_secret_value())
            signature = hmac.digest(key, f"{alert.id}.{sent}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
        self._post(body, headers)


def _signing_key(secret: str) -> bytes:
    if not secret.startswith("whsec_"):
        return secret.encode()
    try:
        return base64.b64decode(secret.removeprefix("whsec_") + "==")
    except ValueError:
        raise ValueError("a secret that starts with whsec_ must go on in base64.") from None
