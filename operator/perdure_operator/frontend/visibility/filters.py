"""Turns a list filter into SQL. Only this file's own text goes into the SQL: users' names and values are bound."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from temporalio.api.enums.v1 import WorkflowExecutionStatus

from perdure_model.presentation.listing import status_name
from perdure_operator.frontend.visibility.syntax import invalid, literal, parse
from perdure_protocol.search_attributes import (
    DATETIME,
    DOUBLE,
    INT,
    KEYWORD,
    KEYWORD_LIST,
    PREDEFINED,
    SYSTEM,
    TEXT,
    TYPE_NAMES,
    Value,
    typed,
)
from perdure_protocol.util.go_duration import parse_go_duration
from perdure_protocol.util.units import SECOND

if TYPE_CHECKING:
    from lark import Token, Tree

# SQLite refuses an expression of about 500.
MAX_CONDITIONS = 400
MAX_VALUES = 10_000
MAX_DEPTH = 20

STATUS_NAMES = {
    number: name.removeprefix("WORKFLOW_EXECUTION_STATUS_").title().replace("_", "")
    for name, number in WorkflowExecutionStatus.items()
}
# Includes the names that Perdure prints, such as Suspended for Paused.
_STATUS_SPELLINGS: dict[object, str] = {
    spelling: name
    for number, name in STATUS_NAMES.items()
    for spelling in (number, name, WorkflowExecutionStatus.Name(number), status_name(number))
}

_COMPARATORS = {"=": "=", "!=": "=", "<>": "=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_OPERATORS = {"member": "IN", "between": "BETWEEN", "starts_with": "STARTS_WITH", "is_null": "IS NULL"}
_ALLOWED_OPERATORS: Mapping[int, tuple[str, ...]] = {KEYWORD_LIST: ("=", "IN", "IS NULL"), TEXT: ("=", "IS NULL")}


@dataclass(frozen=True)
class Filter:
    condition: str
    parameters: list[Value]
    by_status: bool
    # A system field, which is also its column's name, and whether it descends.
    order: tuple[str, bool] | None


class _Field(NamedTuple):
    name: str
    kind: int


def compile_filter(text: str, registered: Mapping[str, int]) -> Filter:
    where: Any
    group_by: Any
    order_by: Any
    where, group_by, order_by = parse(text).children
    compiler = _Compiler(registered)
    condition = compiler.condition(where, negated=False, depth=0) if where else "TRUE"
    if group_by and compiler.field(group_by.children[0]).name != "ExecutionStatus":
        raise invalid("GROUP BY takes only ExecutionStatus")
    order = None
    if order_by:
        name, direction = order_by.children
        order = (compiler.field(name).name, bool(direction and direction.type == "DESC"))
        if order[0] not in SYSTEM:
            raise invalid(f"ORDER BY takes only a field of the run, such as StartTime or CloseTime, not {order[0]}")
    return Filter(condition, compiler.parameters, bool(group_by), order)


def attribute_key(name: str, kind: int) -> str:
    """Includes the type, since a name can be removed and registered again as another."""
    return f"{kind}:{name}"


def words_in(text: str) -> str:
    """Text without case, accents or punctuation, and with a space on each side of each word."""
    plain = "".join(each for each in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(each))
    return " ".join(["", *re.findall(r"[^\W_]+", plain), ""])


class _Compiler:
    def __init__(self, registered: Mapping[str, int]) -> None:
        self.parameters: list[Value] = []
        self._kinds = {**registered, **PREDEFINED, **SYSTEM}
        self._conditions = 0

    def field(self, token: "Token") -> _Field:
        written = token.strip("`")
        # Temporal's prefix is optional, and a schedule is listed as if its id were a workflow's.
        bare = written.removeprefix("Temporal")
        for name in (written, "WorkflowId" if bare == "ScheduleId" else bare, f"Temporal{written}"):
            if name in self._kinds:
                return _Field(name, self._kinds[name])
        raise invalid(f"{written[:100]!r} is not a search attribute of this namespace")

    def condition(self, node: "Tree[Any]", negated: bool, depth: int) -> str:
        """Carries NOT down to each comparison, so that a run without the attribute matches neither it nor its NOT."""
        if depth > MAX_DEPTH:
            raise invalid(f"it is nested more than {MAX_DEPTH} deep")
        children: list[Any] = node.children
        if node.data == "negation":
            return self.condition(children[0], not negated, depth + 1)
        if node.data in ("any", "all"):
            connective = " OR " if (node.data == "any") != negated else " AND "
            return f"({connective.join(self.condition(child, negated, depth + 1) for child in children)})"
        name, modifier, *values = children
        if node.data == "compare":
            operator, opposite = _COMPARATORS[modifier], modifier in ("!=", "<>")
        else:
            operator, opposite = _OPERATORS[node.data], modifier is not None
        return self._comparison(self.field(name), operator, values, negated != opposite)

    def _comparison(self, field: _Field, operator: str, tokens: list["Token"], negated: bool) -> str:
        allowed = _ALLOWED_OPERATORS.get(field.kind)
        if (allowed and operator not in allowed) or (operator == "STARTS_WITH" and field.kind != KEYWORD):
            raise invalid(f"{operator} does not apply to {field.name}, which is of type {TYPE_NAMES[field.kind]}")
        values = [_value(field, token) for token in tokens]
        maybe_not = "NOT " if negated else ""
        if field.name in SYSTEM:
            return f"{maybe_not}({self._predicate(field, field.name, operator, values)})"
        self.parameters.append(attribute_key(*field))
        runs_with_it = "SELECT run FROM attributes WHERE name = ?"
        if operator == "IS NULL":
            self._count(1)
            return f"id IN ({runs_with_it})" if negated else f"id NOT IN ({runs_with_it})"
        predicate = self._predicate(field, "value", operator, values)
        if field.kind in (KEYWORD_LIST, TEXT):
            # For a list or a text, != means that no element or word matches.
            return f"id {maybe_not}IN ({runs_with_it} AND ({predicate}))"
        return f"id IN ({runs_with_it} AND {maybe_not}({predicate}))"

    def _predicate(self, field: _Field, column: str, operator: str, values: list[Value]) -> str:
        conditions = 1
        if field.kind == TEXT:
            values = [words for words in map(words_in, str(values[0]).split()) if words.strip()]
            if not values:
                raise invalid(f"the text to find in {field.name} has no words")
            conditions = len(values)
            predicate = " OR ".join([f"instr({column}, ?)"] * conditions)
        elif operator == "STARTS_WITH":
            # A range, so that an index serves it. No UTF-8 text has the byte FF.
            values = values * 2
            predicate = f"{column} >= ? AND {column} < ? || x'ff'"
        elif operator == "IN":
            predicate = f"{column} IN ({', '.join('?' * len(values))})"
        else:
            predicate = f"{column} {operator} {' AND '.join('?' * len(values))}"
        self.parameters += values
        self._count(conditions)
        return predicate

    def _count(self, conditions: int) -> None:
        self._conditions += conditions
        if self._conditions > MAX_CONDITIONS or len(self.parameters) > MAX_VALUES:
            raise invalid(f"it has more than {MAX_CONDITIONS} conditions or {MAX_VALUES} values")


def _value(field: _Field, token: "Token") -> Value:
    try:
        value = literal(token)
        if field.name == "ExecutionStatus":
            if value not in _STATUS_SPELLINGS:
                raise ValueError(f"it is one of {', '.join(list(STATUS_NAMES.values())[1:])}")
            return _STATUS_SPELLINGS[value]
        if field.name == "ExecutionDuration" and isinstance(value, str):
            value = _duration(value)
        if field.kind == DATETIME and type(value) is int:
            return typed(value // 1000, INT)
        return typed(value, DOUBLE if field.kind == INT else field.kind)
    except ValueError as error:
        raise invalid(f"invalid value for {field.name}, of type {TYPE_NAMES[field.kind]}: {str(error)[:200]}") from None


def _duration(text: str) -> int:
    if clock := re.fullmatch(r"([0-9]+):([0-5]?[0-9]):([0-5]?[0-9])", text):
        hours, minutes, seconds = map(int, clock.groups())
        return ((hours * 60 + minutes) * 60 + seconds) * SECOND
    return int(text) if text.isdigit() else parse_go_duration(text)
