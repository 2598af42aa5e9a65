"""A definition's input schema: a part of JSON Schema with no references, checked on a meter."""

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from perdure_protocol.definition.expression.meter import CHARACTERS_PER_UNIT, ExpressionError, Meter
from perdure_protocol.definition.expression.v1.patterns import matches
from perdure_protocol.definition.revision import LATEST, Revision
from perdure_protocol.definition.template import Problem

_ONE_SCHEMA = ("items", "additionalProperties", "not")
_SEVERAL_SCHEMAS = ("allOf", "anyOf", "oneOf")
_KEYWORDS = frozenset(
    {*_ONE_SCHEMA, *_SEVERAL_SCHEMAS, "type", "properties", "required", "enum", "const", "pattern"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
    | {"minItems", "maxItems", "minProperties", "maxProperties"}
    | {"default", "title", "description", "examples", "format"}
)
_MOST_SCHEMAS = 1000
_DEEPEST = 16
_KEYWORD_COST = 10

_meter: ContextVar[Meter] = ContextVar("meter")


class BadInput(ValueError):
    """The input does not meet the schema."""


def schema_problems(schema: dict[str, Any], path: str, revision: Revision = LATEST) -> list[Problem]:
    import jsonschema

    found = []
    meter = Meter()
    pending: list[tuple[Any, str, int]] = [(schema, path, 0)]
    for each, where, depth in pending:
        if depth > _DEEPEST or len(pending) > _MOST_SCHEMAS:
            return [Problem(where, f"a schema may have {_MOST_SCHEMAS} parts, nested {_DEEPEST} deep")]
        if not isinstance(each, dict):
            continue
        found += [Problem(f"{where}.{key}", "is not a supported keyword") for key in each if key not in _KEYWORDS]
        pending += [(part, f"{where}.{key:.80}", depth + 1) for key, part in _parts(each)]
        if isinstance(each.get("pattern"), str):
            try:
                matches(meter, "", each["pattern"])
            except ExpressionError as error:
                found.append(Problem(f"{where}.pattern", str(error)))
        # The check below would compare each of their items with every other.
        for key in ("required", "type"):
            if isinstance(each.get(key), list) and not all(isinstance(name, str) for name in each[key]):
                found.append(Problem(f"{where}.{key}", "must be a list of strings"))
    if found:
        return found
    try:
        # With no formats, or it would hold patterns to Python's syntax.
        jsonschema.Draft202012Validator.check_schema(schema, format_checker=jsonschema.FormatChecker(()))
    except jsonschema.SchemaError as error:
        return [Problem(path + error.json_path[1:], _brief(error.message))]
    return []


def checked_input(schema: dict[str, Any] | None, value: Any, revision: Revision = LATEST) -> Any:
    """The input with its defaults. Raises BadInput."""
    if schema is None:
        return value
    meter = Meter()
    token = _meter.set(meter)
    try:
        meter.weigh(value)
        if value is None:
            value = schema.get("default", {} if schema.get("type") == "object" or "properties" in schema else None)
        value = _with_defaults(schema, value, meter)
        error = next(_validator()(schema).iter_errors(value), None)
    except ExpressionError as refusal:
        raise BadInput(f"input could not be checked: {refusal}") from None
    finally:
        _meter.reset(token)
    if error:
        raise BadInput(f"input{error.json_path[1:200]}: {_brief(error.message)}")
    return value


def _parts(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in schema.items():
        if key in _ONE_SCHEMA:
            yield key, value
        elif key in _SEVERAL_SCHEMAS and isinstance(value, list):
            yield from ((f"{key}[{index}]", part) for index, part in enumerate(value))
        elif key == "properties" and isinstance(value, dict):
            yield from ((f"{key}.{name}", part) for name, part in value.items())


def _with_defaults(schema: Any, value: Any, meter: Meter) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list) and "items" in schema:
        return [_with_defaults(schema["items"], each, meter) for each in value]
    if isinstance(value, dict) and "properties" in schema:
        meter.charge(len(schema["properties"]))
        value = dict(value)
        for name, part in schema["properties"].items():
            if name not in value and isinstance(part, dict) and "default" in part:
                meter.weigh(part["default"])
                value[name] = part["default"]
            if name in value:
                value[name] = _with_defaults(part, value[name], meter)
    return value


@functools.cache
def _validator() -> Any:
    import jsonschema

    def pattern(validator: Any, wanted: str, value: Any, schema: Any) -> Iterator[Any]:
        if isinstance(value, str) and not matches(_meter.get(), value, wanted):
            yield jsonschema.ValidationError(f"{value!r} does not match {wanted!r}")

    def additional(validator: Any, rest: Any, value: Any, schema: Any) -> Iterator[Any]:
        # The library's own takes them in set order, so its first error differs between processes.
        for name in value if isinstance(value, dict) else ():
            if name not in schema.get("properties", ()):
                if rest is False:
                    yield jsonschema.ValidationError(f"{name!r} is not a known property")
                else:
                    yield from validator.descend(value[name], rest, path=name)

    standard = jsonschema.Draft202012Validator
    checks = {**standard.VALIDATORS, "pattern": pattern, "additionalProperties": additional}
    metered = {name: _metered(name, check) for name, check in checks.items()}
    return jsonschema.validators.extend(standard, metered)  # type: ignore[no-untyped-call]


def _metered(keyword: str, check: Callable[..., Any]) -> Callable[..., Iterator[Any]]:
    def metered(validator: Any, argument: Any, value: Any, schema: Any) -> Iterator[Any]:
        meter = _meter.get()
        meter.charge(_KEYWORD_COST + (len(argument) if isinstance(argument, list | dict) else 0))
        if keyword in ("enum", "const"):
            meter.weigh(argument)
        elif keyword in ("items", "additionalProperties") and isinstance(value, list | dict):
            meter.charge(_KEYWORD_COST * len(value))
        elif keyword in _SEVERAL_SCHEMAS:
            for _ in range(argument.count(False)):
                meter.weigh(value)
        for error in check(validator, argument, value, schema) or ():
            # Each message quotes the whole value.
            meter.charge(5 * _KEYWORD_COST + 4 * len(error.message) // CHARACTERS_PER_UNIT)
            yield error

    return metered


def _brief(message: str) -> str:
    return message if len(message) <= 300 else f"{message[:150]} ... {message[-150:]}"
