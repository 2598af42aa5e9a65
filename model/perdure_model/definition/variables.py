"""Which variables and steps an expression may read, given its place in the definition."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, get_args

from perdure_model.definition.revision import Revision
from perdure_model.definition.summary import StepOutcome, StepState
from perdure_model.definition.template import CompileContext, TemplateCompiler, spelling_hint

_STEP_FIELDS = ("output", "state", "error")
_RUN_FIELDS = ("id", "runId", "name", "namespace", "startTime", "scheduledTime")
_ENDING_FIELDS = ("outcome", "failure")
# Where each of the variables that only some places have is known.
_LOCAL_VARIABLES = {
    "item": "inside a step that has forEach",
    "index": "inside a step that has forEach",
    "iteration": "inside a step that has repeat",
    "group": "in the finally of a step or a group",
}
_MAX_HINTS = 5


@dataclass(slots=True, eq=False)
class StepNames:
    """The steps of one group. A set of them is a bit mask, so that long dependency chains stay cheap."""

    bits: dict[str, int]
    # Where the group is. None for a definition and for a template.
    outer: "Place | None" = None
    # A run need not keep the other steps' outputs.
    outputs_read: set[str] = field(default_factory=set)
    # The steps around the group that are read inside it.
    outer_reads: dict[str, None] = field(default_factory=dict)
    # The names of the artifacts of each step that gives some, and has no forEach.
    artifacts: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Place:
    context: CompileContext
    names: StepNames
    # The steps of `names` that have finished by then.
    finished: int = 0
    variables: frozenset[str] = frozenset()
    run_has_ended: bool = False
    # Collects the ConfigMaps that are read here.
    config_maps: dict[str, None] = field(default_factory=dict)

    def compiler(self) -> TemplateCompiler:
        check_comparison = self._check_comparison if self.context.revision >= Revision.V2 else None
        return TemplateCompiler(self.context, self._check_read, check_comparison)

    def can_read_step(self, name: str) -> bool:
        if name in self.names.bits:
            return bool(self.names.bits[name] & self.finished)
        return self.names.outer is not None and self.names.outer.can_read_step(name)

    def _check_read(self, read: list[str]) -> str | None:
        match read:
            case ["input", *_] | ["run"]:
                return None
            case [name, *_] if name in _LOCAL_VARIABLES and name not in self.variables:
                return f"{name} is known only {_LOCAL_VARIABLES[name]}"
            case ["group", name, *_] if name not in _ENDING_FIELDS:
                return f"group has {', '.join(_ENDING_FIELDS)}"
            case [name, *_] if name in _LOCAL_VARIABLES:
                return None
            case ["run", name, *_] if name in _ENDING_FIELDS:
                advice = f"; a group's finally has group.{name}" if "group" in self.variables else ""
                return None if self.run_has_ended else f"run.{name} is known only in finally{advice}"
            case ["run", name, *_]:
                return None if name in _RUN_FIELDS else f"run has {', '.join(_RUN_FIELDS + _ENDING_FIELDS)}"
            case ["steps", name, *below]:
                return self._check_step(name, below)
            case ["steps"]:
                return "name the step, as in steps.NAME.output"
            case ["configMaps", name, *_]:
                self.config_maps[name] = None
                return None
            case ["configMaps"]:
                return "name the ConfigMap, as in configMaps.NAME.KEY"
            case ["secrets", *_]:
                return "only an http step takes ${secrets.NAME.KEY}, with nothing else inside; a job uses secretKeyRef"
        return (
            f"there is no variable {read[0]:.80}; there are input, steps, run and configMaps, and $${{ is a plain ${{"
        )

    def _check_comparison(self, read: list[str], literal: Any) -> str | None:
        """A comparison with a value that the variable cannot have would give the same answer in every run."""
        possible: tuple[str, ...]
        match read:
            case ["run" | "group", "outcome"]:
                possible = get_args(StepOutcome)
            case ["steps", _, "state"]:
                possible = get_args(StepState)
            case ["run" | "group", "failure", "step"] | ["steps", _, "error", "step"] if literal is not None:
                known = self._step_names()
                if isinstance(literal, str) and literal in known:
                    return None
                return f"there is no step {literal!r:.80}{hint(self.context, str(literal), known)}"
            case _:
                return None
        if literal in possible:
            return None
        return f"{'.'.join(read)} is never {literal!r:.80}; it is one of {', '.join(possible)}"

    def _check_step(self, name: str, below: list[str]) -> str | None:
        place = self
        while name not in place.names.bits:
            if place.names.outer is None:
                return self._no_such_step(name)
            place.names.outer_reads[name] = None
            place = place.names.outer
        if not place.can_read_step(name):
            return f"step {name} may not have finished by then; move it earlier, or add it to dependsOn"
        if below and below[0] not in _STEP_FIELDS:
            return f"a step has {', '.join(_STEP_FIELDS)}"
        if below[:1] in ([], ["output"]):
            place.names.outputs_read.add(name)
        if artifacts := place.names.artifacts.get(name):
            match below:
                case ["output", "artifacts", artifact, *_] if artifact not in artifacts:
                    return f"step {name} gives no artifact {artifact!r:.80}{hint(self.context, artifact, artifacts)}"
                case ["output", part, *_] if part not in ("result", "artifacts"):
                    return f"step {name} has outputs, so its output has result and artifacts"
        return None

    def _no_such_step(self, name: str) -> str:
        if len(self.context.problems) > _MAX_HINTS:
            return f"there is no step {name!r:.80}"
        known = self._step_names()
        if hyphenated := next((each for each in known if each.startswith(f"{name}-")), None):
            return f"there is no step {name}; a name with a hyphen is written steps['{hyphenated}']"
        return f"there is no step {name!r:.80}{hint(self.context, name, known)}"

    def _step_names(self) -> dict[str, int]:
        outer = self.names.outer
        return self.names.bits | outer._step_names() if outer else self.names.bits


def hint(context: CompileContext, name: str, known: Iterable[str]) -> str:
    """A search for a close spelling is slow, so only the first problems get one."""
    return "" if len(context.problems) > _MAX_HINTS else spelling_hint(name, list(known)[:200])
