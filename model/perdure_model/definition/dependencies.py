"""Checks the dependsOn of a list of steps, and finds which steps have finished before each begins."""

import graphlib
from typing import NamedTuple

from perdure_model.definition import model
from perdure_model.definition.template import CompileContext, Problem
from perdure_model.definition.variables import hint

_ENDINGS = ("Succeeded", "Failed", "Skipped")


class Dependencies(NamedTuple):
    after: list[str]
    # For some of `after`: the states, one of which that step must have ended in.
    required_states: dict[str, list[str]]


def dependencies_of(
    steps: list[model.StepSpec], path: str, fail_fast: bool, context: CompileContext
) -> dict[str, Dependencies]:
    by_name = {step.name: step for step in steps}
    found = {}
    for index, step in enumerate(steps):
        previous = [steps[index - 1].name] if index else []
        after: dict[str, list[str]] = {}
        for position, entry in enumerate(previous if step.depends_on is None else step.depends_on):
            name, dot, state = entry.partition(".")
            if name not in by_name:
                problem = f"there is no step {name!r:.80} in {path}{hint(context, name, by_name)}"
            elif dot and state not in _ENDINGS:
                problem = f"a step ends as one of {', '.join(_ENDINGS)}{hint(context, state, _ENDINGS)}"
            elif state == "Failed" and fail_fast and not by_name[name].continue_on_error:
                problem = f"a failure of {name} stops this step too; give it continueOnError, or set failFast: false"
            else:
                after.setdefault(name, []).extend([state] if state else [])
                continue
            context.problems.append(Problem(f"{path}[{index}].dependsOn[{position}]", problem))
        found[step.name] = Dependencies(list(after), {name: states for name, states in after.items() if states})
    return found


def finished_before(
    steps: list[model.StepSpec],
    dependencies: dict[str, Dependencies],
    bits: dict[str, int],
    path: str,
    context: CompileContext,
) -> dict[str, int]:
    """For each step, the bit mask of the steps that it depends on, directly or not."""
    after = {name: each.after for name, each in dependencies.items()}
    finished = dict.fromkeys(after, 0)
    try:
        for name in graphlib.TopologicalSorter(after).static_order():
            for earlier in after[name]:
                finished[name] |= finished[earlier] | bits[earlier]
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        explicit = {step.name: index for index, step in enumerate(steps) if step.depends_on}
        culprit = next(explicit[name] for name in cycle if name in explicit)
        context.problems.append(Problem(f"{path}[{culprit}].dependsOn", f"makes a cycle: {' -> '.join(cycle):.500}"))
        # Every bit is set, so that the cycle causes no further problems.
        return dict.fromkeys(after, -1)
    return finished
