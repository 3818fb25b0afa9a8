"""Where history is kept, what goes into it, and for how long."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from budgets.options import OptionError, Options
from resilience.store.urls import state_folder

_OFF = ("false", "off", "no", "0")
_POSTGRES = re.compile(r"postgres(ql)?(\+psycopg)?://")

Days = Annotated[int, Field(ge=1, le=36_500, strict=True)]
_ONE_OR_MORE = BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)


class History(Options):
    """`Stack(history=History(...))`, for more than a URL."""

    url: str | None = Field(default=None, repr=False)
    prompts: bool = False
    """Store each call's request."""
    replies: bool = False
    redact_fields: Annotated[tuple[str, ...], _ONE_OR_MORE] = ()
    redact_patterns: Annotated[tuple[re.Pattern[str], ...], _ONE_OR_MORE] = ()
    placeholder: str = "[REDACTED]"
    keep_details_days: Days | None = None
    """None follows what the namespace was last given, at first 30."""
    keep_days: Days | None = None
    """Likewise, at first 365."""

    @field_validator("url", mode="before")
    @classmethod
    def _known_scheme(cls, url: Any) -> Any:
        if url is not None:
            locate(url)
        return url


def locate(url: object) -> Path | str:
    """A SQLite file's path, or a URL for psycopg."""
    text = url.strip() if isinstance(url, str) else ""
    if scheme := _POSTGRES.match(text):
        return "postgresql://" + text[scheme.end() :]
    path = text.removeprefix("sqlite:///")
    if path not in (text, "", ":memory:"):
        return Path(path).expanduser().resolve()
    # The URL may hold a password, so it is not quoted.
    raise OptionError(
        "history must be sqlite:/// and a file's path, a postgresql:// URL, History(...) or False."
    )


def resolve(option: object) -> tuple[Path | str, History] | None:
    """The database and the options that `history=` stands for. None if history is off."""
    options = option if isinstance(option, History) else History.model_construct()
    url = options.url if isinstance(option, History) else option
    if url is None or url is True:
        url = os.environ.get("RESILIENCE_HISTORY") or f"sqlite:///{state_folder() / 'history.db'}"
    if url is False or (isinstance(url, str) and url.strip().lower() in _OFF):
        return None
    return locate(url), options
