"""A model's schema in the structural form that a CustomResourceDefinition needs."""

import json
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

Schema = dict[str, Any]

FREE_FORM = {"x-kubernetes-preserve-unknown-fields": True}
_KEPT = ("type", "format", "enum", "pattern", "minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        result = super().model_schema(schema)
        if rules := getattr(schema["cls"], "RULES", None):
            result["x-kubernetes-validations"] = [rule._asdict() for rule in rules]
        return result


def structural_schema(model: type[BaseModel]) -> Schema:
    schema = model.model_json_schema(schema_generator=_WithRules)
    return _convert(schema, schema.get("$defs", {}))


def _convert(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    schema = _flatten(schema, definitions)
    result: Schema = {}
    if description := " ".join(schema.get("description", "").split()):
        # Defaults are described and not declared: the API server would write them into every resource.
        default = schema.get("default")
        shown = default if isinstance(default, str) else json.dumps(default)
        result["description"] = f"{description} The default is {shown}." if default else description
    result |= {key: schema[key] for key in (*_KEPT, "required") if key in schema}
    if "const" in schema:
        result["enum"] = [schema["const"]]
    if "exclusiveMinimum" in schema:
        result |= {"minimum": schema["exclusiveMinimum"], "exclusiveMinimum": True}

    if "properties" in schema:
        result["properties"] = {name: _convert(field, definitions) for name, field in schema["properties"].items()}
    elif schema.get("type") == "object":
        values: Any = schema.get("additionalProperties") or next(iter(schema.get("patternProperties", {}).values()), {})
        values = _convert(values if isinstance(values, dict) else {}, definitions)
        result |= {"additionalProperties": values} if "type" in values else FREE_FORM
    elif schema.get("type") == "array":
        items = _convert(schema["items"], definitions)
        result["items"] = items if "type" in items else items | {"nullable": True}
    elif "type" not in schema:
        result |= FREE_FORM
    return result | {key: value for key, value in schema.items() if key.startswith("x-kubernetes-")}


def _flatten(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Inlines a `$ref`, and drops the null alternative that makes a field optional."""
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf")}
    if "$ref" in schema:
        return _flatten(definitions[schema["$ref"].rpartition("/")[2]], definitions) | rest
    choices = [choice for choice in schema.get("anyOf", []) if choice.get("type") != "null"]
    return _flatten(choices[0], definitions) | rest if len(choices) == 1 else rest
