"""Checks a definition and compiles it into a plan: the order of its steps, and what each may read."""

import graphlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

from perdure_model.definition import model
from perdure_model.definition.actions import CompiledAction, compile_action, timeout_seconds
from perdure_model.definition.input_schema import schema_problems
from perdure_model.definition.pod_fields import pod_field_problems
from perdure_model.definition.revision import LATEST_REVISION, Revision
from perdure_model.definition.summary import StepOutcome, StepState
from perdure_model.definition.template import CompileContext, Problem, TemplateCompiler, Value, spelling_hint

MAX_DEFINITION_BYTES = 512 << 10

_STEP_FIELDS = ("output", "state", "error")
_RUN_FIELDS = ("id", "runId", "name", "namespace", "startTime", "scheduledTime")
_FINAL_RUN_FIELDS = ("outcome", "failure")
_MAX_HINTS = 5
_MAX_PROBLEMS = 50


@dataclass(frozen=True, slots=True)
class CompiledStep:
    name: str
    after: list[str]
    when: Any
    when_reads_item: bool
    # None unless the step has forEach.
    items: Any
    parallelism: int
    action: CompiledAction
    compensation: CompiledAction | None
    continue_on_error: bool


@dataclass(slots=True)
class Plan:
    spec: model.DefinitionSpec
    revision: Revision
    steps: list[CompiledStep] = field(default_factory=list)
    final_steps: list[CompiledStep] = field(default_factory=list)
    output: Any = None
    timeout_seconds: float | None = None
    # A run need not keep the other steps' outputs.
    outputs_read: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)


def find_problems(spec: model.DefinitionSpec) -> list[Problem]:
    """The problems that prevent a new run of the definition from starting."""
    found = compile_plan(spec).problems
    reported = {problem.path for problem in found}
    in_pods = (
        problem
        for path, action in _actions(spec)
        if action.job
        for problem in pod_field_problems(action.job.template, f"{path}.job.template")
        if problem.path not in reported
    )
    return list(itertools.islice(itertools.chain(found, in_pods), _MAX_PROBLEMS))


def referenced_definitions(spec: model.DefinitionSpec) -> list[str]:
    """The definitions that this one runs as children. Each of those may run others."""
    children = [action.workflow.definition_ref for _, action in _actions(spec) if action.workflow]
    return list(dict.fromkeys(child.name for child in children if child))


def _actions(spec: model.DefinitionSpec) -> Iterator[tuple[str, model.ActionSpec]]:
    """Each step and each compensation, with its path."""
    for section, steps in (("steps", spec.steps), ("finally", spec.finally_ or [])):
        for index, step in enumerate(steps):
            yield f"{section}[{index}]", step
            if step.compensate:
                yield f"{section}[{index}].compensate", step.compensate


def compile_plan(spec: model.DefinitionSpec, revision: Revision = LATEST_REVISION) -> Plan:
    """The plan may be run only if it has no problems."""
    try:
        size = len(spec.model_dump_json(exclude_defaults=True).encode())
    except ValueError as error:
        return Plan(spec, revision, problems=[Problem("", f"the definition has no JSON form: {error}")])
    if size > MAX_DEFINITION_BYTES:
        message = f"the definition is larger than {MAX_DEFINITION_BYTES >> 10} KiB"
        return Plan(spec, revision, problems=[Problem("", message)])
    return _Planner(spec, revision).plan


class _Planner:
    """Sets of steps are bit masks (`_bits` has each step's bit), so that long dependency chains stay cheap."""

    def __init__(self, spec: model.DefinitionSpec, revision: Revision) -> None:
        self.plan = plan = Plan(spec, revision)
        self._context = CompileContext(plan.problems, revision)
        self._bits: dict[str, int] = {}
        for section, steps in (("steps", spec.steps), ("finally", spec.finally_ or [])):
            for index, step in enumerate(steps):
                if step.name in self._bits:
                    self._report(f"{section}[{index}].name", f"another step is named {step.name}")
                self._bits.setdefault(step.name, 1 << len(self._bits))
        if plan.problems:
            return
        self._main_steps = (1 << len(spec.steps)) - 1
        if spec.input_schema is not None:
            plan.problems += schema_problems(spec.input_schema, "inputSchema", revision)
        plan.steps = self._section("steps", spec.steps)
        plan.final_steps = self._section("finally", spec.finally_ or [])
        compiler = self._compiler(self._main_steps)
        plan.output = compiler.value(spec.output, "output")
        plan.timeout_seconds = timeout_seconds(spec.timeout, "timeout", compiler)

    def _report(self, path: str, message: str) -> None:
        self.plan.problems.append(Problem(path, message))

    def _hint(self, name: str, known: Iterable[str]) -> str:
        return "" if len(self.plan.problems) > _MAX_HINTS else spelling_hint(name, list(known)[:200])

    def _section(self, section: str, steps: list[model.StepSpec]) -> list[CompiledStep]:
        indexes = {step.name: index for index, step in enumerate(steps)}
        after: dict[str, list[str]] = {}
        for index, step in enumerate(steps):
            previous = [steps[index - 1].name] if index else []
            dependencies = previous if step.depends_on is None else step.depends_on
            after[step.name] = [name for name in dict.fromkeys(dependencies) if name in indexes]
            for position, name in enumerate(dependencies):
                if name not in indexes:
                    message = f"there is no step {name!r:.80} in {section}{self._hint(name, indexes)}"
                    self._report(f"{section}[{index}].dependsOn[{position}]", message)
        finished_before = dict.fromkeys(indexes, self._main_steps if section == "finally" else 0)
        try:
            for name in graphlib.TopologicalSorter(after).static_order():
                for earlier in after[name]:
                    finished_before[name] |= finished_before[earlier] | self._bits[earlier]
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            culprit = next(name for name in cycle if steps[indexes[name]].depends_on)
            self._report(f"{section}[{indexes[culprit]}].dependsOn", f"makes a cycle: {' -> '.join(cycle):.500}")
            # Every bit is set, so that the cycle causes no further problems.
            finished_before = dict.fromkeys(indexes, -1)
        return [
            self._step(step, f"{section}[{index}]", after[step.name], finished_before[step.name], section == "finally")
            for index, step in enumerate(steps)
        ]

    def _step(self, step: model.StepSpec, path: str, after: list[str], visible: int, final: bool) -> CompiledStep:
        outside = self._compiler(visible, final)
        inside = self._compiler(visible, final, looping=bool(step.for_each))
        when = items = compensation = None
        if step.when is not None:
            when = inside.value(step.when, f"{path}.when")
            if not isinstance(when, Value):
                self._report(f"{path}.when", "must be one expression, as in ${input.total > 100}")
        if step.for_each:
            items = outside.value(step.for_each.items, f"{path}.forEach.items")
            if not isinstance(items, list | Value):
                self._report(f"{path}.forEach.items", "must be a list or one expression, as in ${input.items}")
        if step.compensate and final:
            self._report(f"{path}.compensate", "steps in finally are never compensated")
        elif step.compensate:
            compensation_compiler = self._compiler(visible | self._bits[step.name], looping=bool(step.for_each))
            compensation = compile_action(step.compensate, f"{path}.compensate", compensation_compiler)
        return CompiledStep(
            name=step.name,
            after=after,
            when=when,
            when_reads_item=isinstance(when, Value)
            and any(read[0] in ("item", "index") for read in when.expression.reads),
            items=items,
            parallelism=step.for_each.parallelism if step.for_each else 1,
            action=compile_action(step, path, inside),
            compensation=compensation,
            continue_on_error=step.continue_on_error,
        )

    def _compiler(self, visible: int, final: bool = False, looping: bool = False) -> TemplateCompiler:
        def check(read: list[str]) -> str | None:
            match read:
                case ["input", *_] | ["run"]:
                    return None
                case ["item" | "index" as name, *_]:
                    return None if looping else f"{name} is known only inside a step that has forEach"
                case ["run", name, *_] if name in _FINAL_RUN_FIELDS:
                    return None if final else f"run.{name} is known only in finally"
                case ["run", name, *_]:
                    return None if name in _RUN_FIELDS else f"run has {', '.join(_RUN_FIELDS + _FINAL_RUN_FIELDS)}"
                case ["steps", name, *below]:
                    return self._check_step(name, below, visible)
                case ["steps"]:
                    return "name the step, as in steps.NAME.output"
                case ["secrets", *_]:
                    return (
                        "only an http step takes ${secrets.NAME.KEY}, with nothing else inside; a job uses secretKeyRef"
                    )
            return f"there is no variable {read[0]:.80}; there are input, steps and run, and $${{ is a plain ${{"

        check_comparison = self._check_comparison if self.plan.revision >= Revision.V2 else None
        return TemplateCompiler(self._context, check, check_comparison)

    def _check_comparison(self, read: list[str], literal: Any) -> str | None:
        """A comparison with a value that the variable cannot have would give the same answer in every run."""
        possible: tuple[str, ...]
        match read:
            case ["run", "outcome"]:
                possible = get_args(StepOutcome)
            case ["steps", _, "state"]:
                possible = get_args(StepState)
            case ["run", "failure", "step"] | ["steps", _, "error", "step"] if literal is not None:
                if isinstance(literal, str) and literal in self._bits:
                    return None
                return f"there is no step {literal!r:.80}{self._hint(str(literal), self._bits)}"
            case _:
                return None
        if literal in possible:
            return None
        return f"{'.'.join(read)} is never {literal!r:.80}; it is one of {', '.join(possible)}"

    def _check_step(self, name: str, below: list[str], visible: int) -> str | None:
        if name not in self._bits:
            if len(self.plan.problems) <= _MAX_HINTS:
                for known in self._bits:
                    if known.startswith(f"{name}-"):
                        return f"there is no step {name}; a name with a hyphen is written steps['{known}']"
            return f"there is no step {name!r:.80}{self._hint(name, self._bits)}"
        if not self._bits[name] & visible:
            return f"step {name} may not have finished by then; move it earlier, or add it to dependsOn"
        if below and below[0] not in _STEP_FIELDS:
            return f"a step has {', '.join(_STEP_FIELDS)}"
        if below[:1] in ([], ["output"]):
            self.plan.outputs_read.add(name)
        return None
