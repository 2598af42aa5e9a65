"""A schedule's condition: the expression that says whether a time in its spec starts a run."""

from dataclasses import dataclass
from typing import NamedTuple

from perdure_model.definition.expression.meter import COST_BUDGET, CostMeter, ExpressionError
from perdure_model.definition.expression.times import Timestamp
from perdure_model.definition.expression.values import kind_of
from perdure_model.definition.template import CompileContext, TemplateCompiler, Value, spelling_hint

MAX_LENGTH = 1000

# The server evaluates a condition, hundreds of times over when it catches up, so it gets less than a step's budget.
_COST_BUDGET = 2000
_VARIABLES = {"run": ("scheduledTime",), "schedule": ("lastScheduledTime", "succeeded", "failed")}
_KNOWN = ", ".join(f"{variable}.{name}" for variable, names in _VARIABLES.items() for name in names)


class PastRuns(NamedTuple):
    # In nanoseconds, or 0 if there has been no run.
    last_scheduled_time: int = 0
    succeeded: int = 0
    failed: int = 0


@dataclass(frozen=True)
class Condition:
    expression: Value

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """Raises ValueError."""
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it may have {MAX_LENGTH} characters")
        context = CompileContext()
        compiled = TemplateCompiler(context, _check_read).condition(text.strip(), "when", "schedule.failed < 3")
        if context.problems or compiled is None:
            raise ValueError(context.problems[0].message)
        return cls(compiled)

    def holds(self, scheduled_time: int, past: PastRuns) -> bool:
        """Raises ExpressionError."""
        last = Timestamp(past.last_scheduled_time) if past.last_scheduled_time else None
        scope = {
            "run": {"scheduledTime": Timestamp(scheduled_time)},
            "schedule": {"lastScheduledTime": last, "succeeded": past.succeeded, "failed": past.failed},
        }
        meter = CostMeter()
        meter.charge(COST_BUDGET - _COST_BUDGET)
        value = self.expression.evaluate(scope, meter)
        if not isinstance(value, bool):
            raise ExpressionError(f"when: it must be true or false, and is of type {kind_of(value)}")
        return value


def _check_read(read: list[str]) -> str | None:
    variable, *fields = read
    if variable in _VARIABLES and (not fields or fields[0] in _VARIABLES[variable]):
        return None
    name = ".".join(read[:2])
    return f"{name} is not one of {_KNOWN}{spelling_hint(name, _KNOWN.split(', '))}"
