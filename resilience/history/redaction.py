"""Takes secrets out of what is about to be stored."""

import re
from typing import Any

from resilience.history.options import History

_SECRET_FIELDS = (
    *("apikey", "accesskey", "privatekey", "secretkey", "secret", "token", "password", "passwd"),
    *("authorization", "cookie", "credentials", "webhookurl"),
)
"""How their names end, as `_bare` writes them."""
# Each starts with a literal, which lets `re` skip quickly through a long prompt. Looking behind
# keeps it from matching by chance inside a word or an encoded image.
_SECRETS = [
    re.compile(pattern)
    for pattern in (
        r"sk-(?<![A-Za-z0-9]sk-)[\w-]{16,}",
        r"gsk_\w{20,}",
        r"xai-\w{20,}",
        r"AIza(?<![\w+/]AIza)[\w-]{30,}",
        r"A[KS]IA(?<![\w+/]....)[A-Z0-9]{16}",
        r"gh[pousr]_\w{30,}",
        r"xox[a-z]-[\w-]{10,}",
        r"Bearer [\w.~+/=-]{16,}",
        r"https://hooks\.slack\.com/[\w/]+",
        r"://[^\s/:@]{0,256}:[^\s/@]{1,256}@",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\]*",
    )
]
_JSON_FIELD = re.compile(
    r'"([\w .-]{1,64})"(\s{0,8}:\s{0,8})("(?:[^"\\]|\\.)*+"|-?\d[\d.]*+)', re.DOTALL
)


def _bare(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


class Redactor:
    def __init__(self, options: History) -> None:
        self._own_fields = {*map(_bare, options.redact_fields)}
        self._patterns = [*_SECRETS, *options.redact_patterns]
        self._placeholder = options.placeholder

    def clean(self, value: Any) -> Any:
        """A copy of plain JSON values, without the secrets."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return [self.clean(item) for item in value]
        if isinstance(value, dict):
            return {self._text(name): self._field(name, item) for name, item in value.items()}
        return value

    def _field(self, name: str, value: Any) -> Any:
        # A tool's schema may describe a "password", and that description is no secret.
        hidden = _bare(name) in self._own_fields if isinstance(value, dict) else self._hides(name)
        return self._placeholder if value and hidden else self.clean(value)

    def _hides(self, name: str) -> bool:
        return (bare := _bare(name)) in self._own_fields or bare.endswith(_SECRET_FIELDS)

    def _text(self, text: str) -> str:
        if '"' in text:  # A tool's arguments and result are JSON inside a string.
            text = _JSON_FIELD.sub(self._json_field, text)
        for pattern in self._patterns:
            text = pattern.sub(self._replacement, text)
        return text

    def _replacement(self, match: re.Match[str]) -> str:
        return self._placeholder if match[0] else ""

    def _json_field(self, match: re.Match[str]) -> str:
        if not self._hides(match[1]):
            return match[0]
        return f'"{match[1]}"{match[2]}"{self._placeholder}"'
