"""CEL's operators, apart from those that may skip an operand."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from perdure_model.definition.expression.meter import CHARACTERS_PER_UNIT, CostMeter, ExpressionError
from perdure_model.definition.expression.times import Duration, Timestamp
from perdure_model.definition.expression.values import (
    INT_RANGE,
    NUMBERS,
    UInt,
    checked_int,
    checked_uint,
    exact_double,
    kind_of,
)

_ORDERED = (bool, str, bytes, Timestamp, Duration)
_TIME_RESULTS: dict[tuple[type, str, type], type] = {
    (Timestamp, "+", Duration): Timestamp,
    (Duration, "+", Timestamp): Timestamp,
    (Duration, "+", Duration): Duration,
    (Timestamp, "-", Duration): Timestamp,
    (Timestamp, "-", Timestamp): Duration,
    (Duration, "-", Duration): Duration,
}


def equal(left: Any, right: Any) -> bool:
    """Does not charge the meter. Unlike Python's `==`, true is not 1, and NaN differs from itself inside a list too."""
    if type(left) is not type(right):
        return _are_comparable_numbers(left, right) and left == right
    if isinstance(left, list):
        return len(left) == len(right) and all(map(equal, left, right))
    if isinstance(left, dict):
        return len(left) == len(right) and all(has_key(right, key) and equal(left[key], right[key]) for key in left)
    return bool(left == right)


def check_ordered(left: Any, right: Any) -> None:
    """Raises unless Python's `<` gives CEL's answer for these values."""
    if not (_are_comparable_numbers(left, right) or (type(left) is type(right) and type(left) in _ORDERED)):
        raise ExpressionError(f"cannot compare {kind_of(left)} with {kind_of(right)}")


def _are_comparable_numbers(left: Any, right: Any) -> bool:
    if type(left) not in NUMBERS or type(right) not in NUMBERS:
        return False
    if isinstance(left, float) != isinstance(right, float):
        integer, double = (right, left) if isinstance(left, float) else (left, right)
        # CEL would round the integer and call them equal, although they are not.
        if integer.bit_length() < 1024 and float(integer) == double:
            exact_double(integer)
    return True


def has_key(mapping: dict[Any, Any], key: Any) -> bool:
    if isinstance(key, str):
        return key in mapping
    if not isinstance(key, int | float) or key not in mapping:
        return False
    # Python takes true for 1. Only a literal has such keys, so the map is small.
    return key not in (0, 1) or any(equal(key, other) for other in mapping)


def contains(container: Any, item: Any) -> bool:
    if isinstance(container, dict):
        if not isinstance(item, str | int | float):
            raise ExpressionError(f"{kind_of(item)} cannot be the key of a map")
        return has_key(container, item)
    if isinstance(container, list):
        if isinstance(item, str):
            return item in container
        return any(equal(item, each) for each in container)
    raise ExpressionError(f"the operator in needs a list or a map, not {kind_of(container)}")


def quotient(dividend: int, divisor: int) -> int:
    """Rounds toward zero, where Python's `//` rounds down."""
    if divisor == 0:
        raise ExpressionError("division by zero")
    magnitude = abs(dividend) // abs(divisor)
    return magnitude if (dividend < 0) == (divisor < 0) else -magnitude


def _remainder(dividend: int, divisor: int) -> int:
    return dividend - divisor * quotient(dividend, divisor)


def _divide_doubles(dividend: float, divisor: float) -> float:
    if divisor == 0:
        return dividend * math.copysign(math.inf, divisor)
    return dividend / divisor


_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": quotient,
    "%": _remainder,
}
_ON_DOUBLES: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide_doubles,
}


def arithmetic(symbol: str, meter: CostMeter, left: Any, right: Any) -> Any:
    """Numbers of different types mix, which standard CEL forbids, because Kubernetes stores 1.0 as 1."""
    if type(left) in NUMBERS and type(right) in NUMBERS:
        if not isinstance(left, float) and not isinstance(right, float):
            return _integer_arithmetic(symbol, meter, left, right)
        if symbol in _ON_DOUBLES:
            return _ON_DOUBLES[symbol](exact_double(left), exact_double(right))
    elif symbol == "+" and type(left) is type(right) and isinstance(left, str | bytes | list):
        length = len(left) + len(right)
        meter.charge(length if isinstance(left, list) else length // CHARACTERS_PER_UNIT)
        return left + right
    elif result_type := _TIME_RESULTS.get((type(left), symbol, type(right))):
        return result_type(_ON_INTEGERS[symbol](left.nanoseconds, right.nanoseconds))
    raise ExpressionError(f"the operator {symbol} cannot take {kind_of(left)} and {kind_of(right)}")


def _integer_arithmetic(symbol: str, meter: CostMeter, left: int, right: int) -> int:
    # JSON can hold integers of any length.
    meter.charge((left.bit_length() + right.bit_length()) // 64)
    result = _ON_INTEGERS[symbol](left, right)
    match isinstance(left, UInt), isinstance(right, UInt):
        case True, True:
            return checked_uint(result)
        case False, False:
            return checked_int(result)
    return checked_uint(result) if result >= INT_RANGE.stop else checked_int(result)


def _weigh_operand(meter: CostMeter, value: Any) -> None:
    if isinstance(value, str | bytes):
        meter.charge(len(value) // CHARACTERS_PER_UNIT)
    elif isinstance(value, list | dict):
        meter.weigh(value)


def _equal(meter: CostMeter, left: Any, right: Any) -> bool:
    # A test such as `steps.a.output == null` costs nothing, however large the output is.
    if type(left) is type(right):
        _weigh_operand(meter, left)
    return equal(left, right)


def _in(meter: CostMeter, item: Any, container: Any) -> bool:
    _weigh_operand(meter, item)
    if isinstance(container, list):
        meter.weigh(container)
    return contains(container, item)


def _compare(holds: Callable[[Any, Any], bool], meter: CostMeter, left: Any, right: Any) -> bool:
    check_ordered(left, right)
    _weigh_operand(meter, left)
    return holds(left, right)


def _negate(value: Any) -> Any:
    if type(value) is int:
        return checked_int(-value)
    if type(value) is float:
        return -value
    raise ExpressionError(f"the operator - cannot take {kind_of(value)}")


def bool_operand(value: Any, symbol: str) -> bool:
    if not isinstance(value, bool):
        raise ExpressionError(f"the operator {symbol} needs a bool, not {kind_of(value)}")
    return value


UNARY: dict[str, Callable[[Any], Any]] = {"-": _negate, "!": lambda value: not bool_operand(value, "!")}
BINARY: dict[str, Callable[[CostMeter, Any, Any], Any]] = {
    **{symbol: functools.partial(arithmetic, symbol) for symbol in _ON_INTEGERS},
    "==": _equal,
    "!=": lambda meter, left, right: not _equal(meter, left, right),
    "<": functools.partial(_compare, operator.lt),
    "<=": functools.partial(_compare, operator.le),
    ">": functools.partial(_compare, operator.gt),
    ">=": functools.partial(_compare, operator.ge),
    "in": _in,
}
