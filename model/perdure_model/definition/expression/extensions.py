"""The functions on strings, lists and numbers that go beyond CEL's core. Most follow cel-go's extensions."""

import functools
import itertools
import math
import string
from collections.abc import Callable
from typing import Any

from perdure_model.definition.expression.meter import CHARACTERS_PER_UNIT, CostMeter
from perdure_model.definition.expression.operators import arithmetic, check_ordered
from perdure_model.definition.expression.times import Duration
from perdure_model.definition.expression.values import NUMBERS, UInt, checked_int, exact_double

# Unicode's White_Space property. Python's strip() also removes four control characters.
_WHITE_SPACE = string.whitespace + "".join(
    map(chr, [0x85, 0xA0, 0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F, 0x3000])
)


def char_at(text: str, index: int) -> str:
    if not 0 <= index <= len(text):
        raise IndexError
    return text[index : index + 1]


def index_of(text: str, wanted: str, start: int = 0) -> int:
    if not 0 <= start <= len(text):
        raise IndexError
    return text.find(wanted, start)


def sliced(sequence: Any, start: int, end: int | None = None) -> Any:
    end = len(sequence) if end is None else end
    if not 0 <= start <= end <= len(sequence):
        raise IndexError
    return sequence[start:end]


def trim(text: str) -> str:
    return text.strip(_WHITE_SPACE)


def replace(meter: CostMeter, text: str, old: str, new: str, limit: int = -1) -> str:
    count = text.count(old) if limit < 0 else min(text.count(old), limit)
    meter.charge(count * len(new) // CHARACTERS_PER_UNIT)
    return text.replace(old, new, count)


def split(meter: CostMeter, text: str, separator: str, limit: int = -1) -> list[str]:
    """The limit counts pieces, not separators."""
    meter.charge(text.count(separator))
    if limit == 0:
        return []
    if separator:
        return text.split(separator, limit - 1 if limit > 0 else -1)
    if 0 < limit < len(text):
        return [*text[: limit - 1], text[limit - 1 :]]
    return list(text)


def join(meter: CostMeter, items: list[str], separator: str = "") -> str:
    meter.charge(len(items) * len(separator) // CHARACTERS_PER_UNIT)
    return separator.join(items)


def flatten(items: list[Any], depth: int = 1) -> list[Any]:
    if depth < 0:
        raise ValueError
    flat: list[Any] = []
    for item in items:
        flat += flatten(item, depth - 1) if depth and isinstance(item, list) else [item]
    return flat


def list_range(meter: CostMeter, length: int) -> list[int]:
    meter.charge(max(length, 0))
    return list(range(length))


def ordered(choose: Callable[[list[Any]], Any], meter: CostMeter, *args: Any) -> Any:
    """Applies `min`, `max` or `sorted` to values that CEL can order."""
    items = _items(args)
    meter.charge(2 * len(items))
    for left, right in itertools.pairwise([*items[:1], *items]):
        check_ordered(left, right)
        if isinstance(right, float) and math.isnan(right):
            raise ValueError
    return choose(items)


def numeric_extreme(choose: Callable[[list[Any]], Any], meter: CostMeter, *args: Any) -> Any:
    if any(type(item) not in NUMBERS for item in _items(args)):
        raise TypeError
    return ordered(choose, meter, *args)


def total(meter: CostMeter, *args: Any) -> Any:
    """Adds from left to right. Python's `sum` rounds doubles differently from 3.12 on."""
    items = _items(args)
    meter.charge(4 * len(items))
    if any(type(item) not in (*NUMBERS, Duration) for item in items):
        raise TypeError
    return functools.reduce(functools.partial(arithmetic, "+", meter), items) if items else 0


def _items(args: tuple[Any, ...]) -> list[Any]:
    """These functions take one list, or its items as arguments."""
    return args[0] if len(args) == 1 and isinstance(args[0], list) else list(args)


def absolute(number: int | float) -> int | float:
    if isinstance(number, UInt):
        return number
    return abs(number) if isinstance(number, float) else checked_int(abs(number))


def rounded(to_integer: Callable[[float], int], number: int | float) -> float:
    double = exact_double(number)
    return float(to_integer(double)) if math.isfinite(double) else double


def half_away_from_zero(number: float) -> int:
    fraction, whole = math.modf(number)
    return int(whole + math.copysign(1, number)) if abs(fraction) >= 0.5 else int(whole)
