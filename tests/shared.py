"""Reference data that lies beside the checkout. Tests that need it skip where it is absent."""

import json
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared_file(name):
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is not beside this checkout", allow_module_level=True)
    return path


def recordings(name):
    """The exchanges recorded in ../shared/recordings/<name>.jsonl, such as "openai-chat"."""
    path = shared_file(f"recordings/{name.removesuffix('.jsonl')}.jsonl")
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
