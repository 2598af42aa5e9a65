"""Reads YAML or JSON as kubectl does, so that a file means the same with and without a cluster."""

import base64
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import yaml
from yaml._yaml import CParser
from yaml.composer import Composer
from yaml.resolver import BaseResolver

from perdure_model.resources.nulls import as_applied

# Aliases let a small file stand for a huge value. The API server takes 3 MiB at most for one resource.
MAX_ALIASED_MIB = 16
# The size that each value counts for, in addition to its text.
_VALUE_BYTES = 16

# kubectl reads YAML 1.1 through go-yaml. Unlike in PyYAML, dates and times such as 12:30 are text.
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
        if mark and "cannot start any token" in cause:
            cause = f"{text[mark.index : mark.index + 1]!r} cannot start a key or a value"
        if "\xa0" in text:
            cause += " (the file has a no-break space, which YAML does not take for a space)"
        elif re.search(r"(?m)^\s*//", text):
            cause += " (a comment begins with #, not //)"
        raise UnreadableError(f"invalid YAML: {cause}", mark.line + 1 if mark else None) from None
    except yaml.YAMLError as error:
        raise UnreadableError(f"invalid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UnreadableError("the values are nested too deeply") from None
    return [document for document in documents if document.value is not None]


def _json_documents(text: str) -> Iterator[Document]:
    decoder = json.JSONDecoder(
        parse_float=_json_number, parse_int=_json_number, parse_constant=_json_number, object_pairs_hook=_json_object
    )
    position = 0
    while start := re.compile(r"\S").search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield Document(as_applied(value))


def _json_number(text: str) -> int | float:
    if (number := _number(text, None)) is None:
        raise UnreadableError(f"{text:.40} is not a number that JSON can hold")
    return number


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        _add(mapping, key, value, None)
    return mapping


def _add(mapping: dict[str, Any], key: str, value: Any, line: int | None) -> None:
    if key in mapping:
        raise UnreadableError(f"the key {key!r:.80} appears twice", line)
    mapping[key] = value


class _Composer(Composer, CParser, BaseResolver):
    """Parses with libyaml, of which kubectl's go-yaml is a port. PyYAML's own parser refuses tabs that both accept."""

    def __init__(self, text: str) -> None:
        CParser.__init__(self, text)
        Composer.__init__(self)
        BaseResolver.__init__(self)
        self._text = text
        # The size so far, with aliases expanded.
        self._size = 0
        self._anchor_sizes: dict[yaml.Node, int] = {}
        self._aliased_size = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event: Any = self.peek_event()
        is_alias = isinstance(event, yaml.AliasEvent)
        if not is_alias:
            # An anchor's name may be used again, for the aliases that follow.
            self.anchors.pop(event.anchor, None)
        size_before = self._size
        node: Any = super().compose_node(parent, index)
        if is_alias:
            self._count_alias(node, event.start_mark.line + 1)
            return node
        self._size += _VALUE_BYTES
        if isinstance(node, yaml.ScalarNode):
            self._size += len(node.value)
            # The tag `!` alone marks text.
            node.tag = event.tag or node.tag
            self._check_scalar(node, in_flow=bool(getattr(parent, "flow_style", False)))
        if event.anchor:
            self._anchor_sizes[node] = self._size - size_before
        return node

    def _count_alias(self, node: yaml.Node, line: int) -> None:
        if node not in self._anchor_sizes:
            raise UnreadableError("an anchor contains itself", line)
        self._size += self._anchor_sizes[node]
        self._aliased_size += self._anchor_sizes[node]
        if self._aliased_size > MAX_ALIASED_MIB << 20:
            raise UnreadableError(f"through its aliases the file expands to more than {MAX_ALIASED_MIB} MiB", line)

    def _check_scalar(self, node: yaml.ScalarNode, in_flow: bool) -> None:
        """Refuses the syntax that libyaml has come to accept since go-yaml was ported."""
        if in_flow and not node.style and "?" in node.value:
            raise UnreadableError("inside [] or {}, kubectl takes a value with ? only in quotes", _line(node))
        written = self._text[node.start_mark.index : node.end_mark.index]
        if node.style == '"' and "\\/" in written.replace("\\\\", ""):
            raise UnreadableError("kubectl does not take the escape \\/ in YAML; write / alone", _line(node))

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        return _PLAIN if kind is yaml.ScalarNode and implicit[0] else ""


def _yaml_documents(text: str) -> Iterator[Document]:
    composer = _Composer(text)
    while composer.check_node():
        node: Any = composer.get_node()
        yield Document(as_applied(_value(node)), node)


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _mapping(node)
    if node.tag == "tag:yaml.org,2002:binary":
        try:
            return base64.b64decode(node.value).decode()
        except ValueError:
            raise UnreadableError("this !!binary value is not base64 of UTF-8 text", _line(node)) from None
    return _scalar(node) if node.tag in _TYPED_TAGS else node.value


def _mapping(node: yaml.MappingNode) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    written: dict[str, None] = {}
    for key_node, value_node in node.value:
        key, value = _value(key_node), _value(value_node)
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
    return mapping


def _scalar(node: yaml.Node) -> Any:
    text: str = node.value
    if text in _WORDS:
        return _WORDS[text]
    if _NOT_FINITE.fullmatch(text):
        raise UnreadableError(f"{text} is not a number that JSON can hold; quote it", _line(node))
    number = None if text.startswith(("_", "._")) else _number(text.replace("_", ""), _line(node))
    return text if number is None else number


def _number(text: str, line: int | None) -> int | float | None:
    """As the API server stores it: a 64-bit integer if it is whole, else a double."""
    if _INTEGER.fullmatch(text):
        whole = int(text, 8 if re.match(r"[-+]?0[0-7]", text) else 0)
        return whole if -(2**63) <= whole < 2**63 else _unrounded_double(whole, line)
    if _FLOAT.fullmatch(text) and math.isfinite(real := float(text)):
        if text.lstrip("-+").isdigit():
            _unrounded_double(int(Decimal(text)), line)
        return int(real) if real.is_integer() and abs(real) < 2**63 else real
    return None


def _unrounded_double(whole: int, line: int | None) -> float:
    """Refuses an integer that a double would round: one this long is usually an id, which rounding would change."""
    double = float(whole)
    if whole not in (double, Decimal(repr(double))):
        raise UnreadableError(f"Kubernetes would round {whole!s:.40} to {double}; quote it", line)
    return double


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
