"""The tree that an expression is parsed into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from perdure_model.definition.expression.meter import CostMeter, ExpressionError
from perdure_model.definition.expression.operators import BINARY, UNARY, bool_operand, has_key
from perdure_model.definition.expression.times import Timestamp
from perdure_model.definition.expression.values import as_text, kind_of, sorted_keys

Scope = dict[str, Any]

CALL_COST = 20
_OPERATOR_COST = 6


class Node:
    __slots__ = ()

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        """Raises nothing but ExpressionError. The result may share parts with the scope: never change it."""
        raise NotImplementedError


@dataclass(slots=True)
class Constant(Node):
    value: Any

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        return self.value


@dataclass(slots=True)
class Variable(Node):
    name: str

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        return scope[self.name]


@dataclass(slots=True)
class Lookup(Node):
    """`a.b`, `a[b]`, and chains of them."""

    base: Node
    keys: list[Node]

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        meter.charge(2 * len(self.keys))
        value = self.base.evaluate(scope, meter)
        for node in self.keys:
            key = node.value if type(node) is Constant else node.evaluate(scope, meter)
            if type(key) is str and len(key) > 256:
                meter.weigh(key)
            value = self.select(value, key)
        return value

    @staticmethod
    def select(container: Any, key: Any) -> Any:
        if type(key) is float and key.is_integer():
            key = int(key)
        if type(container) is dict and (key in container if type(key) is str else has_key(container, key)):
            value = container[key]
            # The scope holds the run's times as datetimes.
            return Timestamp.from_datetime(value) if isinstance(value, datetime) else value
        is_index = isinstance(key, int) and not isinstance(key, bool)
        if isinstance(container, list) and is_index and 0 <= key < len(container):
            return container[key]
        raise lookup_error(container, key)


def lookup_error(container: Any, key: Any) -> ExpressionError:
    if isinstance(container, dict) and isinstance(key, str | int):
        return ExpressionError(f"no such key: {key!r:.80}; has() or `in` tests for one")
    if isinstance(container, list) and isinstance(key, int) and not isinstance(key, bool):
        return ExpressionError(f"index {key} is outside a list of {len(container)}")
    wanted = f"{key!r:.80}" if isinstance(key, str | int) else kind_of(key)
    return ExpressionError(f"cannot look up {wanted} in {kind_of(container)}")


@dataclass(slots=True)
class Has(Node):
    base: Node
    key: str

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        value = self.base.evaluate(scope, meter)
        if value is not None and not isinstance(value, dict):
            raise ExpressionError(f"has() needs a map, not {kind_of(value)}")
        return value is not None and self.key in value


@dataclass(slots=True)
class Size(Node):
    of: Node

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        value = self.of.evaluate(scope, meter)
        if not isinstance(value, str | bytes | list | dict):
            raise ExpressionError(f"{kind_of(value)} has no size")
        return len(value)


@dataclass(slots=True)
class FunctionCall(Node):
    name: str
    function: Callable[..., Any]
    args: Sequence[Node]

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        meter.charge(CALL_COST)
        args = [arg.evaluate(scope, meter) for arg in self.args]
        meter.weigh(args)
        try:
            return self.function(meter, *args)
        except (TypeError, AttributeError, ValueError, LookupError, ArithmeticError, RecursionError):
            # Python's own messages differ between its versions, and a later step can read this message.
            raise ExpressionError(f"{self.name}() cannot take {', '.join(map(_shown, args))}") from None


@dataclass(slots=True)
class Macro(Node):
    """all, exists, exists_one, filter and map. Over a map they take its keys, sorted."""

    name: str
    over: Node
    variable: str
    test: Node | None
    transform: Node | None

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        items = self.over.evaluate(scope, meter)
        if not isinstance(items, list | dict):
            raise ExpressionError(f"{self.name}() needs a list or a map, not {kind_of(items)}")
        meter.charge(CALL_COST + 4 * len(items))
        if isinstance(items, dict):
            meter.weigh(list(items))
            items = sorted_keys(items)
        inner = dict(scope)

        def holds(item: Any) -> bool:
            inner[self.variable] = item
            return self._passes(inner, meter)

        if self.name in ("all", "exists"):
            return _decide(items, holds, meter, decisive=self.name == "exists")
        kept = []
        for item in items:
            if holds(item):
                kept.append(self.transform.evaluate(inner, meter) if self.transform else item)
        return len(kept) == 1 if self.name == "exists_one" else kept

    def _passes(self, scope: Scope, meter: CostMeter) -> bool:
        result = self.test.evaluate(scope, meter) if self.test else True
        if not isinstance(result, bool):
            raise ExpressionError(f"{self.name}() needs a bool from its test, not {kind_of(result)}")
        return result


@dataclass(slots=True)
class ListLiteral(Node):
    items: Sequence[Node]

    def evaluate(self, scope: Scope, meter: CostMeter) -> list[Any]:
        meter.charge(_OPERATOR_COST + 2 * len(self.items))
        return [item.evaluate(scope, meter) for item in self.items]


@dataclass(slots=True)
class MapLiteral(Node):
    entries: Sequence[tuple[Node, Node]]

    def evaluate(self, scope: Scope, meter: CostMeter) -> dict[Any, Any]:
        meter.charge(_OPERATOR_COST * (1 + 2 * len(self.entries)))
        mapping: dict[Any, Any] = {}
        json_keys = set()
        for key_node, value_node in self.entries:
            key = key_node.evaluate(scope, meter)
            if not isinstance(key, str | int):
                raise ExpressionError(f"{kind_of(key)} cannot be the key of a map")
            meter.weigh(key)
            # JSON has one form for 1 and '1', so one of their values would be lost.
            json_key = as_text(key)
            if key in mapping or json_key in json_keys:
                raise ExpressionError(f"the key {json_key:.80} appears twice in a map")
            json_keys.add(json_key)
            mapping[key] = value_node.evaluate(scope, meter)
        return {key: mapping[key] for key in sorted_keys(mapping)}


@dataclass(slots=True)
class Unary(Node):
    symbol: str
    operand: Node

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        meter.charge(_OPERATOR_COST)
        return UNARY[self.symbol](self.operand.evaluate(scope, meter))


@dataclass(slots=True)
class Binary(Node):
    symbol: str
    left: Node
    right: Node

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        meter.charge(_OPERATOR_COST)
        return BINARY[self.symbol](meter, self.left.evaluate(scope, meter), self.right.evaluate(scope, meter))


@dataclass(slots=True)
class Logical(Node):
    """`&&` or `||`."""

    symbol: str
    left: Node
    right: Node

    def evaluate(self, scope: Scope, meter: CostMeter) -> bool:
        meter.charge(_OPERATOR_COST)

        def holds(operand: Node) -> bool:
            return bool_operand(operand.evaluate(scope, meter), self.symbol)

        return _decide((self.left, self.right), holds, meter, decisive=self.symbol == "||")


@dataclass(slots=True)
class Conditional(Node):
    test: Node
    if_true: Node
    if_false: Node

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        meter.charge(_OPERATOR_COST)
        chosen = self.if_true if bool_operand(self.test.evaluate(scope, meter), "?:") else self.if_false
        return chosen.evaluate(scope, meter)


def _decide(operands: Sequence[Any], holds: Callable[[Any], bool], meter: CostMeter, decisive: bool) -> bool:
    """CEL's `&&` and `||`: an operand that gives `decisive` is the result, even if another operand raised an error."""
    first_error = None
    for operand in operands:
        try:
            if holds(operand) is decisive:
                return decisive
        except ExpressionError as error:
            # This raises again if the error was that the budget is spent.
            meter.charge(CALL_COST)
            first_error = first_error or error
    if first_error:
        raise first_error
    return not decisive


def _shown(value: Any) -> str:
    return f"{value!r:.40}" if isinstance(value, str | int | float) and not isinstance(value, bool) else kind_of(value)
