"""Durations as people write them, in a file or at a prompt."""

import re

_SECONDS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 604800),
}
_NUMBER = r"\d{1,12}(?:\.\d{1,9})?"
_PART = rf"({_NUMBER}) ?({'|'.join(_SECONDS)})(?![a-z]) ?"


def parse_duration(text: str) -> float:
    """The seconds in "90", "1.5h", "250ms" or "1h30m"."""
    text = text.strip()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not re.fullmatch(rf"(?:{_PART}){{1,6}}", text):
        raise ValueError(
            f"{text!r:.40} is not a duration. Write seconds, or a form such as 250ms, 30s, 10m, "
            "1h30m or 7d."
        )
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
