"""Meters the cost of evaluation in units of work, never time, so that a replay stops exactly where the run did."""

from typing import Any

# A unit is about a quarter of a microsecond: one value visited, or 16 characters.
COST_BUDGET = 2_000_000
CHARACTERS_PER_UNIT = 16
MAX_DEPTH = 64

_STRINGS = (str, bytes)


class ExpressionError(Exception):
    """An expression is malformed, or could not be evaluated."""


class TooCostly(ExpressionError):
    """The cost budget is spent. Unlike other errors, this one is never absorbed by `||` or `exists`."""


class CostMeter:
    __slots__ = ("patterns", "spent", "unweighed")

    def __init__(self, unweighed: int = 0) -> None:
        self.spent = 0
        # How many more values that are too large to weigh may be passed on whole, at no cost.
        self.unweighed = unweighed
        self.patterns: set[str] = set()

    def charge(self, units: int) -> None:
        self.spent += units
        if self.spent > COST_BUDGET:
            raise TooCostly("it takes too much work or memory; do this in an activity")

    def passes_whole(self, value: Any) -> bool:
        """Whether the value is too large to weigh, and may be passed on all the same."""
        if self.unweighed:
            try:
                CostMeter().weigh(value)
            except TooCostly:
                self.unweighed -= 1
                return True
        return False

    def weigh(self, value: Any) -> None:
        """Charges for a value as if it were copied, so that parts which are shared count each time."""
        if type(value) is str:
            return self.charge(1 + len(value) // CHARACTERS_PER_UNIT)
        if type(value) is int and value.bit_length() <= 64:
            return self.charge(1)
        level = [value]
        for _ in range(MAX_DEPTH):
            below: list[Any] = []
            characters = 0
            for each in level:
                if isinstance(each, _STRINGS):
                    characters += len(each)
                elif isinstance(each, list):
                    self.charge(len(each) + 4)
                    below += each
                elif isinstance(each, dict):
                    self.charge(2 * len(each) + 6)
                    below += each
                    below += each.values()
                elif isinstance(each, int) and each.bit_length() > 64:
                    self.charge(each.bit_length())
            self.charge(1 + characters // CHARACTERS_PER_UNIT)
            if not below:
                return None
            level = below
        raise ExpressionError(f"a value is nested more than {MAX_DEPTH} deep")
