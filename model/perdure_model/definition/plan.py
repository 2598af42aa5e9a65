"""Checks a definition and compiles it into a plan: the order of its steps, and what each may read."""

import functools
import hashlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from perdure_model.base import Model
from perdure_model.definition import model
from perdure_model.definition.actions import CompiledAction, check_step_defaults, compile_action, timeout_seconds
from perdure_model.definition.compiled import (
    CompiledCache,
    CompiledFailWhen,
    CompiledLock,
    CompiledRepeat,
    CompiledStep,
    Group,
    Plan,
    Template,
    is_lock_limit,
)
from perdure_model.definition.containers.pod_fields import container_field_problems
from perdure_model.definition.dependencies import dependencies_of, finished_before
from perdure_model.definition.input_schema import schema_problems
from perdure_model.definition.references import actions_in, all_actions, reference_problems
from perdure_model.definition.revision import LATEST_REVISION, Revision
from perdure_model.definition.template import CompileContext, Problem, Value, as_node
from perdure_model.definition.temporary_outputs import temporary_outputs
from perdure_model.definition.variables import Place, StepNames

MAX_DEFINITION_BYTES = 512 << 10
MAX_GROUP_DEPTH = 10

_MAX_PROBLEMS = 50


def find_problems(spec: model.DefinitionSpec, others: Mapping[str, model.DefinitionSpec] = {}) -> list[Problem]:
    """The problems that prevent a new run from starting. `others` may hold the definitions that it refers to."""
    # podDefaults is compiled for each step, and so are its problems.
    found = list(dict.fromkeys(compile_plan(spec).problems))
    if found and not found[0].path:
        return found
    reported = {problem.path for problem in found}
    in_pods = (
        problem
        for problem in container_field_problems(spec.pod_defaults, all_actions(spec))
        if problem.path not in reported
    )
    return list(itertools.islice(itertools.chain(found, reference_problems(spec, others), in_pods), _MAX_PROBLEMS))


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
    def __init__(self, spec: model.DefinitionSpec, revision: Revision) -> None:
        self.plan = plan = Plan(spec, revision)
        self._context = CompileContext(plan.problems, revision, spec)
        # The names of the groups around the step that is being compiled.
        self._groups: list[str] = []
        self._specs: dict[CompiledStep, model.StepSpec] = {}
        self._cache_paths: dict[CompiledStep, str] = {}
        if not spec.steps and not spec.templates:
            self._report("steps", "this field is required")
        if spec.input_schema is not None:
            plan.problems += schema_problems(spec.input_schema, "inputSchema", revision)
        top = Place(self._context, StepNames({}))
        plan.main = self._group(spec, "", top)
        plan.timeout_seconds = timeout_seconds(spec.timeout, "timeout", top.compiler())
        if spec.step_defaults:
            check_step_defaults(spec.step_defaults, top.compiler())
        for index, template in enumerate(spec.templates or ()):
            self._template(template, f"templates[{index}]")
        temporary = temporary_outputs(self._specs, plan.templates)
        for step, path in self._cache_paths.items():
            if step in temporary:
                self._report(path, "cannot keep a volume or a service, which is gone when its group ends")

    def _report(self, path: str, message: str) -> None:
        self.plan.problems.append(Problem(path, message))

    def _template(self, template: model.TemplateSpec, path: str) -> None:
        if template.name in self.plan.templates:
            self._report(f"{path}.name", f"another template is named {template.name}")
        if template.depends_on is not None:
            self._report(f"{path}.dependsOn", "belongs on the step that uses the template")
        if template.input_schema is not None:
            self.plan.problems += schema_problems(template.input_schema, f"{path}.inputSchema", self.plan.revision)
        step = self._step(template, path, Place(self._context, StepNames({template.name: 1})))
        self.plan.templates[template.name] = Template(Group([step], wraps=step), template.input_schema)

    def _group(self, spec: model.DefinitionSpec | model.StepSpec, prefix: str, outer: Place) -> Group:
        """Compiles the `steps`, `finally` and `output` whose paths begin with `prefix`."""
        steps, final_steps = spec.steps or [], spec.finally_ or []
        names = StepNames({}, outer if isinstance(spec, model.StepSpec) else None)
        wrapped = None
        if isinstance(spec, model.StepSpec) and not steps:
            names.bits[spec.name] = 1
            action = compile_action(spec, prefix.removesuffix("."), replace(outer, names=names, finished=0).compiler())
            wrapped = CompiledStep(spec.name, "/".join(self._groups), action, is_composite=bool(spec.use))
        main_steps = (1 << (len(names.bits) + len(steps))) - 1
        if not self._name_steps(names, {f"{prefix}steps": steps, f"{prefix}finally": final_steps}):
            return Group()
        place = replace(outer, names=names, finished=0, config_maps={})
        ended = replace(place, finished=main_steps)
        compiled = [wrapped] if wrapped else self._section(steps, f"{prefix}steps", place, spec.fail_fast)
        compiled_final = self._finally(final_steps, f"{prefix}finally", ended)
        read_by_steps = set(names.outputs_read)
        names.outputs_read.clear()
        group = Group(
            steps=compiled,
            final_steps=compiled_final,
            output=as_node(ended.compiler().value(spec.output, f"{prefix}output")),
            config_maps=list(ended.config_maps),
            fail_fast=spec.fail_fast,
            outer_reads=list(names.outer_reads),
            wraps=wrapped,
        )
        group.output_steps = [step for step in compiled if step.name in names.outputs_read]
        names.outputs_read.update(read_by_steps)
        for step in group.by_name.values():
            step.keeps_output = step.name in names.outputs_read or step is wrapped
        return group

    def _finally(self, steps: list[model.StepSpec], path: str, place: Place) -> list[CompiledStep]:
        for index, step in enumerate(steps):
            if step.compensate:
                self._report(f"{path}[{index}].compensate", "steps in finally are never compensated")
        if place.names.outer:
            place = replace(place, variables=place.variables | {"group"})
        else:
            place = replace(place, run_has_ended=True)
        return self._section(steps, path, place, fail_fast=False)

    def _name_steps(self, names: StepNames, sections: dict[str, list[model.StepSpec]]) -> bool:
        """Returns False if a name would be ambiguous."""
        problems_before = len(self.plan.problems)
        for path, steps in sections.items():
            for index, step in enumerate(steps):
                if step.name in names.bits or (names.outer and names.outer.can_read_step(step.name)):
                    self._report(f"{path}[{index}].name", f"another step is named {step.name}")
                names.bits.setdefault(step.name, 1 << len(names.bits))
                if (job := step.job or step.script) and job.outputs and not step.for_each:
                    names.artifacts[step.name] = [output.name for output in job.outputs]
        return len(self.plan.problems) == problems_before

    def _section(self, steps: list[model.StepSpec], path: str, place: Place, fail_fast: bool) -> list[CompiledStep]:
        dependencies = dependencies_of(steps, path, fail_fast, self._context)
        finished = finished_before(steps, dependencies, place.names.bits, path, self._context)
        compiled = []
        for index, spec in enumerate(steps):
            here = replace(place, finished=place.finished | finished[spec.name], config_maps={})
            step = self._step(spec, f"{path}[{index}]", here)
            step.after, step.required_states = dependencies[spec.name]
            compiled.append(step)
        return compiled

    def _step(self, spec: model.StepSpec, path: str, place: Place) -> CompiledStep:
        in_item = replace(place, variables=place.variables | {"item", "index"}) if spec.for_each else place
        in_iteration = in_item
        if spec.repeat:
            itself = StepNames({spec.name: 1}, in_item)
            in_iteration = replace(in_item, names=itself, finished=1, variables=in_item.variables | {"iteration"})
        step = CompiledStep(spec.name, "/".join([*self._groups, spec.name]), CompiledAction("steps", {}))
        step.continue_on_error = spec.continue_on_error
        if spec.when is not None:
            step.when = in_item.compiler().condition(spec.when, f"{path}.when", "input.total > 100")
        if spec.for_each:
            self._for_each(step, spec.for_each, f"{path}.forEach", place)
        compensations_before = len(self.plan.compensations)
        if spec.compensate:
            undoing = replace(in_item, finished=place.finished | place.names.bits[spec.name])
            step.compensation = compile_action(spec.compensate, f"{path}.compensate", undoing.compiler())
            self.plan.compensations.append(step.compensation)
        self._body(step, spec, path, in_iteration)
        if spec.fail_when is not None:
            step.fail_when = self._fail_when(spec.name, spec.fail_when, f"{path}.failWhen", in_iteration)
        if spec.repeat:
            step.repeat = self._repeat(spec.repeat, f"{path}.repeat", in_iteration)
        if spec.lock:
            step.lock = self._lock(spec.lock, f"{path}.lock", in_item)
        if spec.cache:
            step.cache = self._cache(spec, spec.cache, f"{path}.cache", in_item)
            if len(self.plan.compensations) > compensations_before:
                self._report(f"{path}.cache", "cannot go with compensate: a later run would reuse what was undone")
            self._cache_paths[step] = f"{path}.cache"
        self._specs[step] = spec
        step.config_maps = list(place.config_maps)
        step.is_composite = bool(step.group or spec.use or spec.repeat or spec.fail_when or spec.lock or spec.cache)
        return step

    def _body(self, step: CompiledStep, spec: model.StepSpec, path: str, place: Place) -> None:
        if not spec.steps:
            if spec.output is not None:
                self._report(f"{path}.output", "only a group, which has steps, takes output")
            if not spec.fail_fast:
                self._report(f"{path}.failFast", "only a group takes failFast; for items, set forEach.failFast")
        # Any other step with `finally` becomes a group, and its action the one step in that.
        if spec.steps or not spec.finally_:
            step.action = compile_action(spec, path, place.compiler())
        if not spec.steps and not spec.finally_:
            return
        if len(self._groups) == MAX_GROUP_DEPTH:
            self._report(path, f"groups may be nested {MAX_GROUP_DEPTH} deep; move this one into a template")
            return
        self._groups.append(spec.name)
        step.group = self._group(spec, f"{path}.", place)
        self._groups.pop()
        if step.group.wraps and (spec.lock or spec.repeat):
            # The timeout also covers the wait for the lock and all the iterations, which are outside that group.
            step.action.total_seconds = step.group.wraps.action.total_seconds

    def _for_each(self, step: CompiledStep, spec: model.ForEach, path: str, place: Place) -> None:
        step.items = place.compiler().value(spec.items, f"{path}.items")
        if not isinstance(step.items, list | Value):
            self._report(f"{path}.items", "must be a list or one expression, as in ${input.items}")
        step.parallelism, step.items_fail_fast = spec.parallelism, spec.fail_fast
        if step.when:
            step.when_reads_item = any(read[0] in ("item", "index") for read in step.when.expression.reads)

    def _repeat(self, spec: model.Repeat, path: str, place: Place) -> CompiledRepeat | None:
        until = place.compiler().condition(spec.until, f"{path}.until", "steps.poll.output.ready")
        every = spec.every.seconds if spec.every else 0
        return CompiledRepeat(until, every, spec.limit, list(place.names.outer_reads)) if until else None

    def _fail_when(self, name: str, text: str, path: str, place: Place) -> CompiledFailWhen | None:
        ended = replace(place, names=StepNames({name: 1}, place), finished=1)
        condition = ended.compiler().condition(text, path, f"steps.{name}.output.status != 201")
        return CompiledFailWhen(condition, list(ended.names.outer_reads)) if condition else None

    def _lock(self, spec: model.Lock, path: str, place: Place) -> CompiledLock:
        name, limit = (
            place.compiler().text(spec.name, f"{path}.name"),
            place.compiler().value(spec.limit, f"{path}.limit"),
        )
        if not isinstance(limit, Value) and not is_lock_limit(limit):
            self._report(f"{path}.limit", f"must be a whole number from 1 to {model.MAX_PARALLEL}, or one expression")
        return CompiledLock(as_node(name), as_node(limit))

    def _cache(self, step: model.StepSpec, spec: model.Cache, path: str, place: Place) -> CompiledCache:
        compiler = place.compiler()
        # The fields that only say when the step runs, or for how long its output is good, do not change that output.
        digests = [_digest(step, exclude={"cache", "depends_on", "when", "lock"}), self._pod_defaults_digest]
        if any(action.use for _, action in actions_in([step], path)):
            digests.append(self._templates_digest)
        return CompiledCache(
            key=as_node(compiler.value(spec.key, f"{path}.key")),
            max_age_seconds=timeout_seconds(spec.max_age, f"{path}.maxAge", compiler),
            step_digest="".join(digests),
        )

    @functools.cached_property
    def _templates_digest(self) -> str:
        return _digest(self.plan.spec, include={"templates"})

    @functools.cached_property
    def _pod_defaults_digest(self) -> str:
        return _digest(self.plan.spec, include={"pod_defaults"})


def _digest(spec: Model, **fields: Any) -> str:
    """The keys are sorted, since a file and the API server give them in different orders."""
    text = json.dumps(spec.model_dump(mode="json", exclude_defaults=True, **fields), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
