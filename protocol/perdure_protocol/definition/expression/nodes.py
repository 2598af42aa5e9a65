"""The parts that an expression is cut into."""

import functools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from perdure_protocol.definition.expression.functions import METERED
from perdure_protocol.definition.expression.meter import CHARACTERS_PER_UNIT, ExpressionError, Meter, TooCostly
from perdure_protocol.definition.expression.values import in_key_order, kind_of, sorted_keys

Scope = dict[str, Any]

_CALL_COST = 20


class Node:
    __slots__ = ()

    def evaluate(self, scope: Scope, meter: Meter) -> Any:
        """Raises nothing but ExpressionError. The result may share parts with the scope: never change it."""
        raise NotImplementedError


@dataclass(slots=True)
class Constant(Node):
    value: Any

    def evaluate(self, scope: Scope, meter: Meter) -> Any:
        return self.value


@dataclass(slots=True)
class Variable(Node):
    name: str

    def evaluate(self, scope: Scope, meter: Meter) -> Any:
        return scope[self.name]


@dataclass(slots=True)
class Lookup(Node):
    """`a.b`, `a[b]`, and chains of them."""

    base: Node
    keys: list[Node]

    def evaluate(self, scope: Scope, meter: Meter) -> Any:
        meter.charge(2 * len(self.keys))
        value = self.base.evaluate(scope, meter)
        for node in self.keys:
            key = node.evaluate(scope, meter)
            if isinstance(key, str) and len(key) > 256:
                meter.weigh(key)
            if isinstance(value, dict) and isinstance(key, str | int):
                if key not in value:
                    raise ExpressionError(f"no such key: {key!r:.80}; has() or `in` tests for one")
            elif isinstance(value, list) and type(key) is int:
                if not 0 <= key < len(value):
                    raise ExpressionError(f"index {key} is outside a list of {len(value)}")
            else:
                wanted = f"{key!r:.80}" if isinstance(key, str | int) else kind_of(key)
                raise ExpressionError(f"cannot look up {wanted} in {kind_of(value)}")
            value = value[key]
        return value


@dataclass(slots=True)
class Has(Node):
    base: Node
    key: str

    def evaluate(self, scope: Scope, meter: Meter) -> Any:
        value = self.base.evaluate(scope, meter)
        if value is not None and not isinstance(value, dict):
            raise ExpressionError(f"has() needs a map, not {kind_of(value)}")
        return value is not None and self.key in value


@dataclass(slots=True)
class Size(Node):
    of: Node

    def evaluate(self, scope: Scope, meter: Meter) -> Any:
        value = self.of.evaluate(scope, meter)
        if not isinstance(value, str | bytes | list | dict):
            raise ExpressionError(f"{kind_of(value)} has no size")
        return len(value)


@dataclass(slots=True)
class Call(Node):
    name: str
    args: Sequence[Node]

    def evaluate(self, scope: Scope, meter: Meter) -> Any:
        meter.charge(_CALL_COST)
        args = [arg.evaluate(scope, meter) for arg in self.args]
        meter.weigh(args)
        try:
            return METERED[self.name](meter, *args)
        except (TypeError, AttributeError, ValueError, LookupError, ArithmeticError, RecursionError):
            # Python's own words differ between its versions, and a later step can read this message.
            raise ExpressionError(f"{self.name}() cannot take {', '.join(map(_shown, args))}") from None


@dataclass(slots=True)
class Macro(Node):
    """all, exists, exists_one, filter and map. Over a map they take its keys, sorted."""

    name: str
    over: Node
    variable: str
    test: Node | None
    transform: Node | None

    def evaluate(self, scope: Scope, meter: Meter) -> Any:
        items = self.over.evaluate(scope, meter)
        if not isinstance(items, list | dict):
            raise ExpressionError(f"{self.name}() needs a list or a map, not {kind_of(items)}")
        meter.charge(_CALL_COST + 4 * len(items))
        if isinstance(items, dict):
            meter.weigh(list(items))
            items = sorted_keys(items)
        inner = dict(scope)
        if self.name in ("all", "exists"):
            return self._decide(items, inner, meter, decisive=self.name == "exists")
        kept = []
        for item in items:
            inner[self.variable] = item
            if self._passes(inner, meter):
                kept.append(self.transform.evaluate(inner, meter) if self.transform else item)
        return len(kept) == 1 if self.name == "exists_one" else kept

    def _decide(self, items: list[Any], scope: Scope, meter: Meter, decisive: bool) -> bool:
        """As with `&&` and `||`, an item that settles the answer outweighs an error in another."""
        first_error = None
        for item in items:
            scope[self.variable] = item
            try:
                if self._passes(scope, meter) is decisive:
                    return decisive
            except ExpressionError as error:
                meter.charge(_CALL_COST)
                first_error = first_error or error
        if first_error:
            raise first_error
        return not decisive

    def _passes(self, scope: Scope, meter: Meter) -> bool:
        verdict = self.test.evaluate(scope, meter) if self.test else True
        if not isinstance(verdict, bool):
            raise ExpressionError(f"{self.name}() needs a bool from its test, not {kind_of(verdict)}")
        return verdict


class Computed(Node):
    """Literals, operators and conversions, for the library. It asks for each other part by calling `_(n)`."""

    __slots__ = ("copies", "cost", "parts", "program")

    def __init__(self, pieces: Sequence[str | Node]) -> None:
        self.parts = [piece for piece in pieces if isinstance(piece, Node)]
        numbers = iter(range(len(self.parts)))
        source = " ".join(piece if isinstance(piece, str) else f"_({next(numbers)})" for piece in pieces)
        self.program = compile_cel(source)
        self.cost = _CALL_COST + 2 * len(pieces) + len(source) // CHARACTERS_PER_UNIT
        # Each `+` copies all that has been joined so far, though much faster than a value is weighed.
        self.copies = pieces.count("+") // 8

    def evaluate(self, scope: Scope, meter: Meter) -> Any:
        meter.charge(self.cost)
        failed: list[BaseException] = []

        def part(number: int) -> Any:
            try:
                meter.charge(_CALL_COST // 2)
                value = self.parts[number].evaluate(scope, meter)
                before = meter.spent
                meter.weigh(value)
                meter.charge((meter.spent - before) * self.copies)
            except BaseException as error:
                failed.append(error)
                meter.charge(5 * _CALL_COST)
                raise
            return value

        try:
            value = self.program.execute(_library().Context(functions={"_": part}))
        except Exception as error:
            meter.charge(_CALL_COST)
            raise (failed[-1] if failed and "Function '_'" in str(error) else _reworded(error)) from None
        # The library takes any exception for an error that `||` may absorb. These are not.
        for absorbed in failed:
            if isinstance(absorbed, TooCostly) or not isinstance(absorbed, ExpressionError):
                raise absorbed
        return in_key_order(value)


def compile_cel(source: str) -> Any:
    try:
        return _library().compile(source)
    except ValueError as error:
        found = re.search(r"ERROR: <input>:\d+:\d+: (?:Syntax error: )?(.*?)(?: expecting .*)?$", str(error), re.M)
        raise ExpressionError(f"syntax error: {found[1] if found else error!s:.200}") from None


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


def _shown(value: Any) -> str:
    return f"{value!r:.40}" if isinstance(value, str | int | float) and not isinstance(value, bool) else kind_of(value)
