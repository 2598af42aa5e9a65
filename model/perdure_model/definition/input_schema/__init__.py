"""A definition's input schema: JSON Schema, with a cost limit. References outside the schema are never fetched."""

from typing import Any

from perdure_model.definition.expression.meter import CostMeter, ExpressionError
from perdure_model.definition.revision import LATEST_REVISION, Revision
from perdure_model.definition.template import Problem

# jsonschema is slow to import, so the modules that use it are loaded only for a definition that has a schema.


class BadInput(ValueError):
    """The input does not match the schema."""


def schema_problems(schema: dict[str, Any], path: str, revision: Revision = LATEST_REVISION) -> list[Problem]:
    from perdure_model.definition.input_schema.compiling import InvalidSchema, compile_schema

    try:
        compile_schema(schema, revision)
    except InvalidSchema as invalid:
        return [Problem(path + problem.path, _truncate(problem.message)) for problem in invalid.problems]
    return []


def checked_input(
    schema: dict[str, Any] | None, value: Any, revision: Revision = LATEST_REVISION, meter: CostMeter | None = None
) -> Any:
    """The input with its defaults. The schema must have no problems. Raises BadInput."""
    if schema is None:
        return value
    from perdure_model.definition.input_schema.compiling import compile_schema
    from perdure_model.definition.input_schema.defaults import with_defaults
    from perdure_model.definition.input_schema.validation import first_error

    compiled = compile_schema(schema, revision)
    meter = meter or CostMeter()
    try:
        meter.weigh(value)
        value = with_defaults(compiled, value, meter)
        error = first_error(compiled, value, meter)
    except ExpressionError as cause:
        raise BadInput(f"input could not be checked: {cause}") from None
    if error:
        raise BadInput(f"input{error.json_path[1:200]}: {_truncate(error.message)}")
    return value


def _truncate(message: str) -> str:
    return message if len(message) <= 300 else f"{message[:150]} ... {message[-150:]}"
