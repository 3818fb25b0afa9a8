"""YAML without its surprises: `NO`, `007` and `1:30` stay text, and a key is given once."""

import re
from typing import Any

import yaml

from resilience.config.files import MAX_DEPTH, TOO_DEEP

_TAG = "tag:yaml.org,2002:"
_PLAIN_TYPES = {
    "null": r"~|null|Null|NULL",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(?:0|[1-9][0-9_]{0,30})",
    "float": r"-?(?:0|[1-9][0-9_]{0,30})\.[0-9]+",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {
        None: [(_TAG + name, re.compile(rf"(?:{form})\Z")) for name, form in _PLAIN_TYPES.items()]
    }
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH + 1:
            raise ValueError(TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"line {line} has a key that is not text. Quote the value.")
            if key.value in seen:
                raise ValueError(f"line {line} gives {key.value!r} again. Give each key once.")
            seen.add(key.value)
            if key.tag not in (f"{_TAG}merge", f"{_TAG}bool"):
                key.tag = f"{_TAG}str"
        return node

    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        # Merges of merges would otherwise double in length at each step.
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


def read_yaml(data: bytes) -> Any:
    try:
        documents = [each for each in yaml.load_all(data, _Loader) if each]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        if error.context_mark and mark and error.context_mark.line != mark.line:
            where += f", in what starts at line {error.context_mark.line + 1}"
        # A password that starts with * or ! is read as an alias or a tag, and would be quoted.
        problem = re.sub(r"(alias|tag|handle) ['\"].*", r"\1", error.problem or "")
        raise ValueError(f"it is not valid YAML{where}: {problem}.") from None
    except yaml.YAMLError:
        raise ValueError("YAML must be text, saved as UTF-8 or UTF-16.") from None
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents. Remove the `---` between them.")
    return documents[0] if documents else None
