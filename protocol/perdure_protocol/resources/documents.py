"""Reads YAML or JSON as kubectl does, so that a file means the same with and without a cluster."""

import base64
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

# Anchors let a small file stand for a huge value. The API server takes 3 MiB at most.
_MOST_VALUES = 1_000_000

# kubectl reads YAML 1.1 through go-yaml. Unlike PyYAML's, its dates and times such as 12:30 are text.
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["y", "Y", "yes", "Yes", "YES", "true", "True", "TRUE", "on", "On", "ON"], True),
    **dict.fromkeys(["n", "N", "no", "No", "NO", "false", "False", "FALSE", "off", "Off", "OFF"], False),
    **dict.fromkeys(["", "~", "null", "Null", "NULL"], None),
}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]{1,16}|0[oO]?[0-7]{1,22}|0[bB][01]{1,64}|[1-9][0-9]{0,19}|0)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_PLAIN = "plain"
_TYPED_TAGS = (_PLAIN, *(f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")))


class UnreadableError(Exception):
    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Document:
    value: Any
    node: yaml.Node | None = None

    def line_of(self, path: Sequence[str | int]) -> int | None:
        """The line of the field at a path, or of the nearest one above it."""
        if (node := self.node) is None:
            return None
        line = _line(node)
        for part in path:
            if isinstance(node, yaml.MappingNode):
                found = [(key, value) for key, value in node.value if key.value == part]
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                found = [(item, item) for item in node.value[part : part + 1]]
            else:
                found = []
            if not found:
                break
            line, node = _line(found[0][0]), found[0][1]
        return line


def read_documents(data: bytes) -> list[Document]:
    """The documents in a file, without the empty ones. Raises UnreadableError."""
    try:
        text = data.decode(json.detect_encoding(data))
        documents = list(_json_documents(text) if re.match(r'\s*\{\s*"', text) else _yaml_documents(text))
    except UnicodeDecodeError as error:
        raise UnreadableError("the file is not UTF-8", data.count(b"\n", 0, error.start) + 1) from None
    except json.JSONDecodeError as error:
        raise UnreadableError(f"invalid JSON: {error.msg}", error.lineno) from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if "\xa0" in text:
            cause += " (the file has a no-break space, which YAML does not take for a space)"
        elif re.search(r"(?m)^\s*//", text):
            cause += " (a comment begins with #, not //)"
        raise UnreadableError(f"invalid YAML: {cause}", mark.line + 1 if mark else None) from None
    except yaml.YAMLError as error:
        raise UnreadableError(f"invalid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UnreadableError("the values are nested too deeply, or an anchor contains itself") from None
    return [document for document in documents if document.value is not None]


def _json_documents(text: str) -> Iterator[Document]:
    decoder = json.JSONDecoder(
        parse_float=_json_number, parse_int=_json_number, parse_constant=_json_number, object_pairs_hook=_json_object
    )
    position = 0
    while start := re.compile(r"\S").search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield Document(value)


def _json_number(text: str) -> int | float:
    if (number := _number(text)) is None:
        raise UnreadableError(f"{text:.40} is not a number that JSON can hold")
    return number


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        _add(mapping, key, value, None)
    return _as_stored(mapping)


def _as_stored(mapping: dict[str, Any]) -> dict[str, Any]:
    """`kubectl apply` drops nulls at any depth, in `input` too, and the API server sorts the keys."""
    return {key: value for key, value in sorted(mapping.items()) if value is not None}


def _add(mapping: dict[str, Any], key: str, value: Any, line: int | None) -> None:
    if key in mapping:
        raise UnreadableError(f"the key {key!r:.80} appears twice", line)
    mapping[key] = value


class _Composer(yaml.BaseLoader):
    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        return _PLAIN if kind is yaml.ScalarNode and implicit[0] else ""


def _yaml_documents(text: str) -> Iterator[Document]:
    budget = iter(range(_MOST_VALUES))
    for node in yaml.compose_all(text, _Composer):
        yield Document(_value(node, budget), node)


def _value(node: yaml.Node, budget: Iterator[int]) -> Any:
    if next(budget, None) is None:
        raise UnreadableError(f"the file expands to more than {_MOST_VALUES} values", _line(node))
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, budget) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, budget)
    if node.tag == "tag:yaml.org,2002:binary":
        try:
            return base64.b64decode(node.value).decode()
        except ValueError:
            raise UnreadableError("this !!binary value is not base64 of UTF-8 text", _line(node)) from None
    return _scalar(node) if node.tag in _TYPED_TAGS else node.value


def _mapping(node: yaml.MappingNode, budget: Iterator[int]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    written: dict[str, None] = {}
    for key_node, value_node in node.value:
        key, value = _value(key_node, budget), _value(value_node, budget)
        if key == "<<" and key_node.tag == _PLAIN:
            # In go-yaml a merge overrides the keys above it.
            for merged in reversed(value if isinstance(value, list) else [value]):
                if not isinstance(merged, dict):
                    raise UnreadableError("<< can only merge mappings", _line(key_node))
                mapping.update(merged)
        elif key is None or isinstance(key, dict | list):
            raise UnreadableError("a key must be text; quote it", _line(key_node))
        else:
            name = key if isinstance(key, str) else json.dumps(key)
            _add(written, name, None, _line(key_node))
            mapping[name] = value
    return _as_stored(mapping)


def _scalar(node: yaml.Node) -> Any:
    text: str = node.value
    if text in _WORDS:
        return _WORDS[text]
    if _NOT_FINITE.fullmatch(text):
        raise UnreadableError(f"{text} is not a number that JSON can hold; quote it", _line(node))
    number = None if text.startswith(("_", "._")) else _number(text.replace("_", ""))
    return text if number is None else number


def _number(text: str) -> int | float | None:
    """As the API server stores it: a 64-bit integer if it is whole, else a double."""
    if _INTEGER.fullmatch(text):
        whole = int(text, 8 if re.match(r"[-+]?0[0-7]", text) else 0)
        return whole if -(2**63) <= whole < 2**63 else float(whole)
    if _FLOAT.fullmatch(text) and math.isfinite(real := float(text)):
        return int(real) if real.is_integer() and abs(real) < 2**63 else real
    return None


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
