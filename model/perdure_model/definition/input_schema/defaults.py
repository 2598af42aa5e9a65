"""Fills in an input from the schema's defaults."""

from collections.abc import Iterator
from typing import Any

from perdure_model.definition.expression.meter import MAX_DEPTH, CostMeter, ExpressionError
from perdure_model.definition.input_schema.compiling import Schema


def with_defaults(schema: Schema, value: Any, meter: CostMeter) -> Any:
    filler = _Filler(schema, meter)
    if value is None:
        chain = list(filler.referenced(schema.root))
        is_object = any(each.get("type") == "object" or "properties" in each for each in chain)
        value = next((each["default"] for each in chain if "default" in each), {} if is_object else None)
    return filler.filled(schema.root, value, 0)


class _Filler:
    def __init__(self, schema: Schema, meter: CostMeter) -> None:
        self._targets = schema.targets
        self._meter = meter

    def referenced(self, part: Any) -> Iterator[dict[str, Any]]:
        """The subschema, and those that it leads to through `$ref`."""
        while isinstance(part, dict):
            yield part
            if part := self._targets.get(id(part)):
                self._meter.charge(4)

    def filled(self, part: Any, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ExpressionError(f"with its defaults it is nested more than {MAX_DEPTH} deep")
        if not isinstance(value, list | dict):
            return value
        for each in self.referenced(part):
            if self._targets:
                # References can lead to the same value many times.
                self._meter.charge(2 * len(value))
            if isinstance(value, list) and "items" in each:
                start = len(each.get("prefixItems", ()))
                value = value[:start] + [self.filled(each["items"], item, depth + 1) for item in value[start:]]
            elif isinstance(value, dict) and "properties" in each:
                value = self._filled_properties(each["properties"], value, depth)
        return value

    def _filled_properties(self, properties: dict[str, Any], value: dict[str, Any], depth: int) -> dict[str, Any]:
        self._meter.charge(len(properties))
        value = dict(value)
        for name, part in properties.items():
            for each in self.referenced(part):
                if name not in value and "default" in each:
                    self._meter.weigh(each["default"])
                    value[name] = each["default"]
            if name in value:
                value[name] = self.filled(part, value[name], depth + 1)
        return value
