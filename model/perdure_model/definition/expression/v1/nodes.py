"""The nodes that only revision 1 has."""

import functools
import logging
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from perdure_model.definition.expression.meter import CHARACTERS_PER_UNIT, CostMeter, ExpressionError, TooCostly
from perdure_model.definition.expression.nodes import CALL_COST, Lookup, Node, Scope, lookup_error
from perdure_model.definition.expression.values import sorted_keys


class V1Lookup(Lookup):
    __slots__ = ()

    @staticmethod
    def select(container: Any, key: Any) -> Any:
        if isinstance(container, dict) and isinstance(key, str | int) and key in container:
            return container[key]
        if isinstance(container, list) and type(key) is int and 0 <= key < len(container):
            return container[key]
        raise lookup_error(container, key)


class Computed(Node):
    """Literals, operators and conversions, for the library. It asks for each other part by calling `_(n)`."""

    __slots__ = ("copies", "cost", "parts", "program")

    def __init__(self, pieces: Sequence[str | Node]) -> None:
        self.parts = [piece for piece in pieces if isinstance(piece, Node)]
        numbers = iter(range(len(self.parts)))
        source = " ".join(piece if isinstance(piece, str) else f"_({next(numbers)})" for piece in pieces)
        self.program = _library().compile(source)
        self.cost = CALL_COST + 2 * len(pieces) + len(source) // CHARACTERS_PER_UNIT
        # Each `+` copies all that has been joined so far, though much faster than a value is weighed.
        self.copies = pieces.count("+") // 8

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        meter.charge(self.cost)
        failed: list[BaseException] = []

        def part(number: int) -> Any:
            try:
                meter.charge(CALL_COST // 2)
                value = self.parts[number].evaluate(scope, meter)
                before = meter.spent
                meter.weigh(value)
                meter.charge((meter.spent - before) * self.copies)
            except BaseException as error:
                failed.append(error)
                meter.charge(5 * CALL_COST)
                raise
            return value

        try:
            value = self.program.execute(_library().Context(functions={"_": part}))
        except Exception as error:
            meter.charge(CALL_COST)
            raise (failed[-1] if failed and "Function '_'" in str(error) else _reworded(error)) from None
        # The library lets `||` absorb any exception, but a spent budget or an internal error must propagate.
        for absorbed in failed:
            if isinstance(absorbed, TooCostly) or not isinstance(absorbed, ExpressionError):
                raise absorbed
        return _in_key_order(value)


@functools.cache
def _library() -> ModuleType:
    # Importing it takes longer than most runs do, and plain lookups never need it.
    import cel

    logging.getLogger("cel").setLevel(logging.ERROR)
    return cel


def _reworded(error: Exception) -> ExpressionError:
    text = str(error)
    if unknown := re.match(r"Undefined variable or function: '(\w+)'", text):
        return ExpressionError(f"{unknown[1]}() cannot take those arguments")
    if text.startswith("No such overload"):
        return ExpressionError("an operator cannot take those types; CEL converts only by int(), double() or string()")
    # The library prints a map in an order of its own.
    return ExpressionError(re.split(r"\. |\bMap\b", text, maxsplit=1)[0][:200])


def _in_key_order(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _in_key_order(value[key]) for key in sorted_keys(value)}
    return [_in_key_order(each) for each in value] if isinstance(value, list) else value
