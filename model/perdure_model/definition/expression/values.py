"""CEL's values as Python holds them, and their JSON form."""

import base64
import json
import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from perdure_model.definition.expression.meter import ExpressionError
from perdure_model.definition.expression.times import Duration, Timestamp

INT_RANGE = range(-(2**63), 2**63)
UINT_RANGE = range(2**64)


class UInt(int):
    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Type:
    """What `type()` gives."""

    name: str
    # How an error message refers to a value of the type.
    noun: str


TYPES = {
    type(None): Type("null_type", "null"),
    bool: Type("bool", "a bool"),
    int: Type("int", "an int"),
    UInt: Type("uint", "a uint"),
    float: Type("double", "a double"),
    str: Type("string", "a string"),
    bytes: Type("bytes", "bytes"),
    list: Type("list", "a list"),
    dict: Type("map", "a map"),
    Timestamp: Type("google.protobuf.Timestamp", "a timestamp"),
    Duration: Type("google.protobuf.Duration", "a duration"),
    Type: Type("type", "a type"),
}
NUMBERS = (int, UInt, float)


def kind_of(value: Any) -> str:
    """The value's type as an error message words it, such as "an int"."""
    python_type = {datetime: Timestamp, timedelta: Duration}.get(type(value), type(value))
    return TYPES[python_type].noun if python_type in TYPES else "a value"


def checked_int(value: int) -> int:
    if int(value) not in INT_RANGE:
        raise ExpressionError("overflow: the result is outside the range of a 64-bit int")
    return int(value)


def checked_uint(value: int) -> UInt:
    if int(value) not in UINT_RANGE:
        raise ExpressionError("overflow: the result is outside the range of a 64-bit uint")
    return UInt(value)


def exact_double(number: int | float) -> float:
    """Converts an integer that is combined with a double. Only `double()` may round."""
    if isinstance(number, float):
        return number
    if number.bit_length() > 1023 or float(number) != number:
        raise ExpressionError(f"{number!s:.40} would be rounded as a double; write double() around it to allow that")
    return float(number)


def sorted_keys(mapping: dict[Any, Any]) -> list[Any]:
    return sorted(mapping, key=lambda key: (isinstance(key, str), key))


_JSON_SCALARS = frozenset([str, int, bool, type(None)])


def as_json(value: Any) -> Any:
    """Copies the value without charging the meter, so the caller must weigh it first."""
    if type(value) in _JSON_SCALARS:
        return value
    match value:
        case UInt():
            return int(value)
        case str() | int() | None:
            return value
        case dict():
            return {as_text(key): as_json(each) for key, each in value.items()}
        case list():
            return [as_json(each) for each in value]
        case float() if math.isfinite(value):
            return value
        case Timestamp() | Duration():
            return str(value)
        case Type(name):
            return name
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
