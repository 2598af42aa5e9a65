"""A definition in the form that the interpreter runs. `plan.py` makes it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perdure_model.definition.actions import CompiledAction
from perdure_model.definition.expression.nodes import Constant, Node
from perdure_model.definition.model import MAX_PARALLEL, DefinitionSpec
from perdure_model.definition.revision import Revision
from perdure_model.definition.template import Problem, Value


class CompiledRepeat(NamedTuple):
    until: Value
    every_seconds: float
    limit: int
    # The other steps that an iteration reads.
    outer_reads: list[str]


class CompiledFailWhen(NamedTuple):
    condition: Value
    # The other steps that it reads.
    outer_reads: list[str]


class CompiledLock(NamedTuple):
    name: Node
    limit: Node


def is_lock_limit(value: Any) -> bool:
    return type(value) is int and 1 <= value <= MAX_PARALLEL


class CompiledCache(NamedTuple):
    key: Node
    max_age_seconds: float | None
    # A digest of the step's text, so that neither another step nor an edited one is given its outputs.
    step_digest: str


@dataclass(slots=True, eq=False)
class CompiledStep:
    name: str
    # Its name, after those of the groups around it: build/test.
    full_name: str
    action: CompiledAction
    after: list[str] = field(default_factory=list)
    # For some of `after`: the states, one of which that step must have ended in.
    required_states: dict[str, list[str]] = field(default_factory=dict)
    followers: list["CompiledStep"] = field(default_factory=list, repr=False)
    when: Value | None = None
    when_reads_item: bool = False
    # None unless the step has forEach.
    items: Any = None
    parallelism: int = 1
    items_fail_fast: bool = True
    repeat: CompiledRepeat | None = None
    fail_when: CompiledFailWhen | None = None
    lock: CompiledLock | None = None
    cache: CompiledCache | None = None
    # Set for a group, and for any other step that has `finally`.
    group: "Group | None" = None
    compensation: CompiledAction | None = None
    continue_on_error: bool = False
    config_maps: list[str] = field(default_factory=list)
    # False if no expression reads the output.
    keeps_output: bool = True
    # True unless each item is one action.
    is_composite: bool = False
    is_final: bool = False


@dataclass(slots=True, eq=False)
class Group:
    """The steps of a definition, of a group or of a template."""

    steps: list[CompiledStep] = field(default_factory=list)
    final_steps: list[CompiledStep] = field(default_factory=list)
    output: Node = field(default_factory=lambda: Constant(None))
    # Those of its steps whose outputs `output` reads.
    output_steps: list[CompiledStep] = field(default_factory=list)
    # The ConfigMaps that `output` reads.
    config_maps: list[str] = field(default_factory=list)
    fail_fast: bool = True
    # The steps around the group that are read inside it.
    outer_reads: list[str] = field(default_factory=list)
    # For a template, or a step with `finally`: the one step, whose output and path are the group's own.
    wraps: CompiledStep | None = None
    by_name: dict[str, CompiledStep] = field(init=False)

    def __post_init__(self) -> None:
        self.by_name = {step.name: step for step in (*self.steps, *self.final_steps)}
        for step in self.by_name.values():
            for earlier in step.after:
                self.by_name[earlier].followers.append(step)
        for step in self.final_steps:
            step.is_final = True

    def all_steps(self) -> Iterator[CompiledStep]:
        """Each step, followed by those inside it. A wrapped step is left out, as the step around it stands for it."""
        for step in self.by_name.values():
            if step is not self.wraps:
                yield step
            if step.group:
                yield from step.group.all_steps()


class Template(NamedTuple):
    group: Group
    input_schema: dict[str, Any] | None


@dataclass(slots=True)
class Plan:
    spec: DefinitionSpec
    revision: Revision
    main: Group = field(default_factory=Group)
    templates: dict[str, Template] = field(default_factory=dict)
    # Every compensation, so that a run's progress can name one by its position.
    compensations: list[CompiledAction] = field(default_factory=list)
    timeout_seconds: float | None = None
    problems: list[Problem] = field(default_factory=list)
