"""CEL's values as Python holds them, and their JSON form."""

import base64
import json
import math
from datetime import datetime, timedelta
from typing import Any

from perdure_protocol.definition.expression.meter import ExpressionError

_KINDS = {
    type(None): "null",
    bool: "a bool",
    int: "an int",
    float: "a double",
    str: "a string",
    bytes: "bytes",
    list: "a list",
    dict: "a map",
    datetime: "a timestamp",
    timedelta: "a duration",
}


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "a value")


def sorted_keys(mapping: dict[Any, Any]) -> list[Any]:
    return sorted(mapping, key=lambda key: (isinstance(key, str), key))


def in_key_order(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: in_key_order(value[key]) for key in sorted_keys(value)}
    return [in_key_order(each) for each in value] if isinstance(value, list) else value


def as_json(value: Any) -> Any:
    """Weigh the value first: this copies it."""
    match value:
        case str() | int() | None:
            return value
        case dict():
            return {as_text(key): as_json(each) for key, each in value.items()}
        case list():
            return [as_json(each) for each in value]
        case float() if math.isfinite(value):
            return value
        case datetime():
            return value.isoformat().replace("+00:00", "Z")
        case timedelta():
            return f"{value.total_seconds():f}".rstrip("0").removesuffix(".") + "s"
        case bytes():
            return base64.b64encode(value).decode()
    raise ExpressionError(f"{value!r:.40} has no JSON form")


def as_text(value: Any) -> str:
    """A string as it is; anything else as JSON."""
    plain = as_json(value)
    return plain if isinstance(plain, str) else json.dumps(plain, separators=(",", ":"), ensure_ascii=False)
