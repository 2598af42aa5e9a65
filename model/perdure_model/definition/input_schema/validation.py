"""Validates a value against an input schema, charging the work to a cost meter.

The library's keywords are replaced where they backtrack, take quadratic time, fetch references, divide doubles, or
follow the order of a set, which differs between processes.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jsonschema
from jsonschema import ValidationError

from perdure_model.definition.expression.meter import CHARACTERS_PER_UNIT, CostMeter, ExpressionError
from perdure_model.definition.input_schema.compiling import Schema

# References can nest keywords deeper than Python's stack allows, and the stack's limit differs between processes.
MAX_NESTED_KEYWORDS = 130

_KEYWORD_COST = 10
_FOR_EACH_ITEM = {
    *("items", "additionalItems", "unevaluatedItems", "contains", "uniqueItems"),
    *("additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"),
}

_Errors = Iterable[ValidationError]


@dataclass(slots=True)
class _Check:
    schema: Schema
    meter: CostMeter
    depth: int = 0

    def matches(self, text: str, pattern: str) -> bool:
        return self.schema.matches(self.meter, text, pattern)


_check: ContextVar[_Check] = ContextVar("check")


def first_error(schema: Schema, value: Any, meter: CostMeter) -> ValidationError | None:
    token = _check.set(_Check(schema, meter))
    try:
        return next(_validator(schema.draft)(schema.root).iter_errors(value), None)
    finally:
        _check.reset(token)


@functools.cache
def _validator(draft: Any) -> Any:
    keywords = {name: _metered(name, _REPLACED.get(name, check)) for name, check in draft.VALIDATORS.items()}
    return jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _metered(keyword: str, validate: Callable[..., _Errors]) -> Callable[..., _Errors]:
    def metered(validator: Any, argument: Any, value: Any, schema: Any) -> _Errors:
        check = _check.get()
        _charge(check.meter, keyword, argument, value)
        if check.depth == MAX_NESTED_KEYWORDS:
            raise ExpressionError(f"the schema's keywords are nested more than {MAX_NESTED_KEYWORDS} deep for it")
        check.depth += 1
        error = next(iter(validate(validator, argument, value, schema) or ()), None)
        check.depth -= 1
        if error is None:
            return []
        # Each message quotes the whole value.
        check.meter.charge(5 * _KEYWORD_COST + 4 * len(error.message) // CHARACTERS_PER_UNIT)
        return [error]

    return metered


def _charge(meter: CostMeter, keyword: str, argument: Any, value: Any) -> None:
    meter.charge(_KEYWORD_COST + (len(argument) if isinstance(argument, list | dict) else 0))
    if keyword in ("enum", "const", "dependentRequired", "dependencies"):
        meter.weigh(argument)
    elif keyword in _FOR_EACH_ITEM and isinstance(value, list | dict):
        meter.charge(_KEYWORD_COST * len(value))
    # The schema `false` has no keyword to charge for its message, which these keywords discard.
    if keyword in ("allOf", "anyOf", "oneOf"):
        for _ in range(argument.count(False)):
            meter.weigh(value)
    elif keyword in ("not", "if", "contains") and argument is False:
        meter.weigh(value)


def _reference(validator: Any, reference: str, value: Any, schema: Any) -> Any:
    return validator.descend(value, _check.get().schema.targets[id(schema)])


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and not _check.get().matches(value, pattern):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, parts: dict[str, Any], value: Any, schema: Any) -> _Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern in _matching_patterns(schema, name):
            yield from validator.descend(value[name], parts[pattern], path=name)


def _matching_patterns(schema: dict[str, Any], name: str) -> list[str]:
    check = _check.get()
    patterns = schema.get("patternProperties", ())
    check.meter.charge(3 * _KEYWORD_COST * len(patterns))
    return [pattern for pattern in patterns if check.matches(name, pattern)]


def _is_declared(schema: dict[str, Any], name: str) -> bool:
    return name in schema.get("properties", ()) or bool(_matching_patterns(schema, name))


def _other_properties(validator: Any, rest: Any, value: dict[str, Any], names: Iterable[str]) -> _Errors:
    for name in names:
        if rest is False:
            yield ValidationError(f"{name!r} is not a known property")
        else:
            yield from validator.descend(value[name], rest, path=name)


def _additional_properties(validator: Any, rest: Any, value: Any, schema: Any) -> _Errors:
    if not isinstance(value, dict):
        return []
    return _other_properties(validator, rest, value, (name for name in value if not _is_declared(schema, name)))


def _unevaluated_properties(validator: Any, rest: Any, value: Any, schema: Any) -> _Errors:
    if not isinstance(value, dict):
        return []
    names = list(value)
    for part in _applied(validator, schema, value):
        if "additionalProperties" in part or ("unevaluatedProperties" in part and part is not schema):
            return []
        names = [name for name in names if not _is_declared(part, name)]
    return _other_properties(validator, rest, value, names)


def _unevaluated_items(validator: Any, rest: Any, value: Any, schema: Any) -> _Errors:
    if not isinstance(value, list):
        return
    indexes = list(range(len(value)))
    for part in _applied(validator, schema, value):
        # Before draft 2020-12, `items` could be a list, with the meaning of `prefixItems`.
        is_tuple = isinstance(part.get("items"), list)
        has_rest = "additionalItems" in part if is_tuple else "items" in part
        if has_rest or ("unevaluatedItems" in part and part is not schema):
            return
        start = len(part["items"] if is_tuple else part.get("prefixItems", ()))
        indexes = [index for index in indexes if index >= start]
        if "contains" in part and "prefixItems" in validator.VALIDATORS:
            indexes = [index for index in indexes if not _passes(validator, part["contains"], value[index])]
    for index in indexes:
        yield from validator.descend(value[index], rest, path=index)


def _applied(validator: Any, schema: dict[str, Any], value: list[Any] | dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema, and each of its subschemas that applies to the whole value."""
    check = _check.get()
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        check.meter.charge(_KEYWORD_COST + 2 * len(value))
        if not isinstance(part, dict):
            continue
        yield part
        pending += [check.schema.targets.get(id(part)), *part.get("allOf", ())]
        choices = [*part.get("anyOf", ()), *part.get("oneOf", ())]
        dependent = part.get("dependentSchemas", {}) if isinstance(value, dict) else {}
        check.meter.charge(len(choices) + len(dependent))
        pending += [choice for choice in choices if _passes(validator, choice, value)]
        pending += [each for name, each in dependent.items() if name in value]
        if "if" in part:
            pending += [part["if"], part.get("then")] if _passes(validator, part["if"], value) else [part.get("else")]


def _passes(validator: Any, schema: Any, value: Any) -> bool:
    return schema if isinstance(schema, bool) else next(validator.descend(value, schema), None) is None


def _unique_items(validator: Any, wanted: bool, value: Any, schema: Any) -> _Errors:
    if not wanted or not isinstance(value, list):
        return
    _check.get().meter.weigh(value)
    first_indexes: dict[Hashable, int] = {}
    for index, item in enumerate(value):
        if (first := first_indexes.setdefault(_hashable(item), index)) != index:
            yield ValidationError(f"items {first} and {index} are the same")


def _hashable(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 is 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # As text, since integers can be chosen so that their hashes collide.
    return repr(value)


def _multiple_of(validator: Any, divisor: float, value: Any, schema: Any) -> _Errors:
    """In decimal, as the numbers were written: as doubles, 19.99 is not a multiple of 0.01."""
    if validator.is_type(value, "number"):
        _check.get().meter.charge(5 * _KEYWORD_COST)
        _check.get().meter.weigh(value)
        is_finite = isinstance(value, int) or math.isfinite(value)
        if not is_finite or Fraction(repr(value)) % Fraction(repr(divisor)):
            yield ValidationError(f"{value!r} is not a multiple of {divisor!r}")


_REPLACED: dict[str, Callable[..., _Errors]] = {
    "$ref": _reference,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "unevaluatedItems": _unevaluated_items,
    "uniqueItems": _unique_items,
    "multipleOf": _multiple_of,
}
