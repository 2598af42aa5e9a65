"""The functions that expressions may call, and the types that each takes. `a.f(b)` is the same as `f(a, b)`."""

import math
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from perdure_model.definition.expression import conversions, extensions
from perdure_model.definition.expression.meter import CostMeter
from perdure_model.definition.expression.operators import contains, quotient
from perdure_model.definition.expression.patterns import matches
from perdure_model.definition.expression.times import Duration, Timestamp
from perdure_model.definition.expression.values import NUMBERS, TYPES, UInt
from perdure_protocol.util.units import SECOND

# A function takes the meter and then the arguments, which have been weighed. Raises TypeError for the wrong types.
Function = Callable[..., Any]

_ANY = tuple(TYPES)
_INTEGER = (int, UInt)
_MILLISECOND = SECOND // 1000


def _metered(function: Function, *parameters: type | tuple[type, ...]) -> Function:
    """For a function that takes the meter, to pay for a result or a loop that can be far larger than its arguments."""
    allowed = [each if isinstance(each, tuple) else (each,) for each in parameters]

    def call(meter: CostMeter, *args: Any) -> Any:
        if len(args) > len(allowed) or any(type(arg) not in types for arg, types in zip(args, allowed, strict=False)):
            raise TypeError
        return function(meter, *args)

    return call


def _linear(function: Callable[..., Any], *parameters: type | tuple[type, ...]) -> Function:
    """For a function whose work is in proportion to its arguments."""
    return _metered(lambda meter, *args: function(*args), *parameters)


def _time_part(of_time: Callable[[datetime], int], of_duration: Callable[[int], int] | None = None) -> Function:
    def part(value: Timestamp | Duration, zone: str | None = None) -> int:
        if isinstance(value, Timestamp):
            return of_time(value.in_zone(zone))
        if of_duration is None or zone is not None:
            raise TypeError
        return of_duration(value.nanoseconds)

    return _linear(part, (Timestamp, Duration), str)


def _contains(container: Any, item: Any) -> bool:
    return item in container if isinstance(container, str) else contains(container, item)


def _milliseconds_part(nanoseconds: int) -> int:
    return quotient(nanoseconds, _MILLISECOND) - 1000 * quotient(nanoseconds, SECOND)


FUNCTIONS: dict[str, Function] = {
    "int": _linear(conversions.to_int, (*NUMBERS, str, Timestamp)),
    "uint": _linear(conversions.to_uint, (*NUMBERS, str)),
    "double": _linear(conversions.to_double, (*NUMBERS, str)),
    "bool": _linear(conversions.to_bool, (bool, str)),
    "string": _linear(conversions.to_string, _ANY),
    "bytes": _linear(conversions.to_bytes, (bytes, str)),
    "timestamp": _linear(conversions.to_timestamp, (Timestamp, int, str)),
    "duration": _linear(lambda value: Duration.parse(value) if isinstance(value, str) else value, (Duration, str)),
    "dyn": _linear(lambda value: value, _ANY),
    "type": _linear(lambda value: TYPES[type(value)], _ANY),
    # Times. Months, and days of the month, week and year count from 0; only getDate counts from 1.
    "getFullYear": _time_part(lambda time: time.year),
    "getMonth": _time_part(lambda time: time.month - 1),
    "getDate": _time_part(lambda time: time.day),
    "getDayOfMonth": _time_part(lambda time: time.day - 1),
    "getDayOfWeek": _time_part(lambda time: time.isoweekday() % 7),
    "getDayOfYear": _time_part(lambda time: time.timetuple().tm_yday - 1),
    "getHours": _time_part(lambda time: time.hour, lambda length: quotient(length, 3600 * SECOND)),
    "getMinutes": _time_part(lambda time: time.minute, lambda length: quotient(length, 60 * SECOND)),
    "getSeconds": _time_part(lambda time: time.second, lambda length: quotient(length, SECOND)),
    "getMilliseconds": _time_part(lambda time: time.microsecond // 1000, _milliseconds_part),
    # Strings.
    "contains": _linear(_contains, (str, list, dict), _ANY),
    "startsWith": _linear(str.startswith, str, str),
    "endsWith": _linear(str.endswith, str, str),
    "matches": _metered(matches, str, str),
    "charAt": _linear(extensions.char_at, str, _INTEGER),
    "indexOf": _linear(extensions.index_of, str, str, _INTEGER),
    "substring": _linear(extensions.sliced, str, _INTEGER, _INTEGER),
    "trim": _linear(extensions.trim, str),
    "lowerAscii": _linear(lambda text: text.encode().lower().decode(), str),
    "upperAscii": _linear(lambda text: text.encode().upper().decode(), str),
    "replace": _metered(extensions.replace, str, str, str, _INTEGER),
    "split": _metered(extensions.split, str, str, _INTEGER),
    "join": _metered(extensions.join, list, str),
    # Lists.
    "sum": extensions.total,
    "min": partial(extensions.ordered, min),
    "max": partial(extensions.ordered, max),
    "sort": _metered(partial(extensions.ordered, sorted), list),
    "reverse": _linear(lambda sequence: sequence[::-1], (list, str)),
    "slice": _linear(extensions.sliced, (list, str), _INTEGER, _INTEGER),
    "flatten": _linear(extensions.flatten, list, _INTEGER),
    "lists.range": _metered(extensions.list_range, _INTEGER),
    # Numbers.
    "math.least": partial(extensions.numeric_extreme, min),
    "math.greatest": partial(extensions.numeric_extreme, max),
    "math.abs": _linear(extensions.absolute, NUMBERS),
    "math.ceil": _linear(partial(extensions.rounded, math.ceil), NUMBERS),
    "math.floor": _linear(partial(extensions.rounded, math.floor), NUMBERS),
    "math.round": _linear(partial(extensions.rounded, extensions.half_away_from_zero), NUMBERS),
    # Encodings.
    "base64.encode": _linear(conversions.encode_base64, (bytes, str)),
    "base64.decode": _linear(conversions.decode_base64, str),
    "json.encode": _metered(conversions.encode_json, _ANY),
    "json.decode": _metered(conversions.decode_json, (str, bytes)),
}
