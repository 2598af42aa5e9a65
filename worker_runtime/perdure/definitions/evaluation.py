"""Evaluates a definition's templates, and charges the work to the current workflow task."""

from typing import Any

import pydantic_core

from perdure.definitions.run_limits import StepThrottle
from perdure.failures import ApplicationError
from perdure.replay.instance import current
from perdure_model.definition.compiled import CompiledStep
from perdure_model.definition.expression.meter import COST_BUDGET, CostMeter, ExpressionError
from perdure_model.definition.expression.nodes import Node, Scope
from perdure_model.definition.expression.values import kind_of
from perdure_model.definition.input_schema import checked_input
from perdure_model.definition.revision import Revision
from perdure_model.definition.template import Value, render
from perdure_protocol import limits
from perdure_protocol.large_values import SET_STORAGE

MAX_VALUE_BYTES = limits.PAYLOAD_BYTES - 1024

# A value that cost no more to render fits in a payload, since one cost unit is at most 100 bytes of JSON.
_MAX_UNMEASURED_COST = 10_000
# What it takes to check even the smallest value against a schema.
_SCHEMA_COST = 500
# Of the values in one action that are past the budget of an expression. It bounds how far a step can multiply them.
_MAX_UNWEIGHED_VALUES = 4


def can_send(value: Any) -> bool:
    return len(pydantic_core.to_json(value)) <= MAX_VALUE_BYTES or current("A definition").may_send_large_values()


class Evaluator:
    def __init__(self, throttle: StepThrottle) -> None:
        self._throttle = throttle

    def payload(self, template: Node, variables: Scope, fixed_cost: int = 0) -> Any:
        """Fails the step if the value is too large, so the run can compensate. The engine would stall it."""
        meter = CostMeter()
        try:
            value = template.evaluate(variables, meter)
        except ExpressionError:
            if meter.spent <= COST_BUDGET or not current("A definition").may_send_large_values():
                raise
            return template.evaluate(variables, CostMeter(_MAX_UNWEIGHED_VALUES))
        finally:
            self._throttle.spend(fixed_cost + meter.spent)
        if meter.spent > _MAX_UNMEASURED_COST and not can_send(value):
            size, limit = len(pydantic_core.to_json(value)), limits.PAYLOAD_BYTES // limits.MIB
            message = f"The value has {size} bytes, and a payload may have {limit} MiB. {SET_STORAGE}"
            raise ApplicationError(message, type="PayloadTooLarge")
        return value

    def holds(self, condition: Value, variables: Scope) -> bool:
        value = self._render(condition, variables)
        if not isinstance(value, bool):
            raise ExpressionError(f"{condition.path}: gave {kind_of(value)}, not true or false")
        return value

    def items(self, step: CompiledStep, variables: Scope) -> list[Any]:
        """The step's forEach items. They depend only on finished steps, so they are recomputed and never stored."""
        items = [None] if step.items is None else self._render(step.items, variables)
        if not isinstance(items, list):
            raise ExpressionError(f"{step.items.path}: gave {kind_of(items)}, not a list")
        return items

    def template_input(self, schema: dict[str, Any] | None, value: Any, revision: Revision) -> Any:
        """The value with its defaults. Raises BadInput."""
        if schema is None:
            return value
        meter = CostMeter()
        try:
            return checked_input(schema, value, revision, meter)
        finally:
            self._throttle.spend(_SCHEMA_COST + meter.spent)

    def _render(self, template: Any, variables: Scope) -> Any:
        meter = CostMeter()
        try:
            return render(template, variables, meter)
        finally:
            self._throttle.spend(meter.spent)
