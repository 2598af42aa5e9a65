"""Conversions between types. Each raises TypeError or ValueError for a value that it cannot take."""

import base64
import json
import math
import re
from typing import Any

import pydantic_core

from perdure_model.definition.expression.meter import CostMeter, ExpressionError
from perdure_model.definition.expression.times import Timestamp
from perdure_model.definition.expression.values import INT_RANGE, UInt, as_json, as_text, checked_int, checked_uint
from perdure_protocol.util.units import SECOND

# Python's own conversions also take spaces, underscores and the digits of other scripts.
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_DOUBLE = re.compile(r"[-+]?([0-9]++(\.[0-9]*+)?|\.[0-9]++)([eE][-+]?[0-9]++)?")
_NOT_FINITE = re.compile(r"[-+]?(inf|infinity|nan)", re.IGNORECASE | re.ASCII)
_BOOLS = {
    **dict.fromkeys(["1", "t", "true", "True", "TRUE"], True),
    **dict.fromkeys(["0", "f", "false", "False", "FALSE"], False),
}


def to_int(value: float | str | Timestamp) -> int:
    if isinstance(value, Timestamp):
        return value.nanoseconds // SECOND
    if isinstance(value, float) and value == INT_RANGE.start:
        raise ExpressionError("overflow: the double is outside the range of a 64-bit int")
    return checked_int(_truncated(value))


def to_uint(value: float | str) -> UInt:
    if not isinstance(value, str) and value < 0:
        raise ValueError
    return checked_uint(_truncated(value))


def _truncated(value: float | str) -> int:
    if isinstance(value, str) and not _INTEGER.fullmatch(value):
        raise ValueError
    return int(value)


def to_double(value: float | str) -> float:
    if not isinstance(value, str) or _NOT_FINITE.fullmatch(value):
        return float(value)
    if not _DOUBLE.fullmatch(value) or math.isinf(float(value)):
        raise ValueError
    return float(value)


def to_bool(value: bool | str) -> bool:
    return value if isinstance(value, bool) else _BOOLS[value]


def to_string(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else as_text(value)


def to_bytes(value: bytes | str) -> bytes:
    return value if isinstance(value, bytes) else value.encode()


def to_timestamp(value: Timestamp | int | str) -> Timestamp:
    if isinstance(value, Timestamp):
        return value
    return Timestamp.parse(value) if isinstance(value, str) else Timestamp(value * SECOND)


def encode_base64(value: bytes | str) -> str:
    return base64.b64encode(to_bytes(value)).decode()


def decode_base64(text: str) -> bytes:
    """Padding is optional."""
    unpadded = text.rstrip("=")
    return base64.b64decode(unpadded + "=" * (-len(unpadded) % 4), validate=True)


def decode_json(meter: CostMeter, text: str) -> Any:
    meter.charge(len(text) // 2)
    return pydantic_core.from_json(text, allow_inf_nan=False)


def encode_json(meter: CostMeter, value: Any) -> str:
    return json.dumps(as_json(value), separators=(",", ":"), ensure_ascii=False)
