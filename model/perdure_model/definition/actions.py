"""Checks and compiles the action of a step or a compensation. Most step kinds have a case in `_arguments`."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic.alias_generators import to_camel

from perdure_model.base import Duration, RetryPolicySpec
from perdure_model.definition import container_model, model
from perdure_model.definition.attempt_options import AttemptOptions, StepDefaults, StepRetry
from perdure_model.definition.containers.arguments import pod_arguments, volume_arguments
from perdure_model.definition.containers.resource import resource_arguments
from perdure_model.definition.expression.meter import CHARACTERS_PER_UNIT
from perdure_model.definition.expression.nodes import Node
from perdure_model.definition.http_template import request_template
from perdure_model.definition.template import TemplateCompiler, Value, as_node

_KINDS = (
    *("activity", "workflow", "http", "job", "script", "service", "volume", "resource"),
    *("sleep", "wait_for_signal", "signal", "fail", "set", "use", "steps"),
)
# The engine retries these itself, and evaluates no expressions.
_ENGINE_RETRIES = ("activity", "http")
# These run the user's code. A wait should not get a timeout by default, nor a POST a retry.
_TAKE_DEFAULTS = ("activity", "job", "script")
_NO_DEFAULTS = StepDefaults()


@dataclass(slots=True, eq=False)
class CompiledAction:
    kind: str
    # The template of the action's arguments, and the meter's charge for the definition's literal text in it.
    arguments: dict[str, Any]
    cost: int = 0
    retry: RetryPolicySpec | None = None
    attempt_seconds: float | None = None
    total_seconds: float | None = None
    retry_when: Value | None = None
    # `arguments`, ready to render.
    node: Node = field(init=False)

    def __post_init__(self) -> None:
        self.node = as_node(self.arguments)


def compile_action(action: model.ActionSpec, path: str, compiler: TemplateCompiler) -> CompiledAction:
    possible = [kind for kind in _KINDS if hasattr(action, kind)]
    kinds = [kind for kind in possible if getattr(action, kind) is not None]
    if len(kinds) != 1:
        found = f"has {' and '.join(map(to_camel, kinds))}, but " if kinds else ""
        compiler.report(path, f"{found}needs exactly one of {', '.join(map(to_camel, possible))}")
        return CompiledAction("", {})
    kind, detail = to_camel(kinds[0]), getattr(action, kinds[0])
    attempt_options = detail if isinstance(detail, AttemptOptions) else AttemptOptions()
    if action.retry and attempt_options.retry:
        compiler.report(f"{path}.retry", f"is also set in {kind}; keep one")
    retry = action.retry or attempt_options.retry
    _check_retry(retry, path, compiler)
    has_default = isinstance(detail, model.WaitForSignalAction) and detail.default is not None
    if has_default and (retry or not attempt_options.timeout):
        compiler.report(f"{path}.{kind}.default", "needs a timeout beside it, and no retry")
    size_before = compiler.size
    arguments = _arguments(kind, detail, f"{path}.{kind}", compiler)
    defaults = (kind in _TAKE_DEFAULTS and compiler.spec.step_defaults) or _NO_DEFAULTS
    attempt_seconds = timeout_seconds(attempt_options.timeout, f"{path}.{kind}.timeout", compiler)
    if defaults.timeout and not (attempt_options.timeout or action.timeout):
        attempt_seconds = defaults.timeout.seconds
    when_path = f"{path}.retry.when" if action.retry else f"{path}.{kind}.retry.when"
    return CompiledAction(
        kind,
        arguments,
        (compiler.size - size_before) // CHARACTERS_PER_UNIT,
        retry or defaults.retry,
        attempt_seconds,
        timeout_seconds(action.timeout, f"{path}.timeout", compiler),
        _retry_when(kind, retry, when_path, compiler, is_step=isinstance(action, model.StepSpec)),
    )


def check_step_defaults(defaults: StepDefaults, compiler: TemplateCompiler) -> None:
    timeout_seconds(defaults.timeout, "stepDefaults.timeout", compiler)
    _check_retry(defaults.retry, "stepDefaults", compiler)


def _check_retry(retry: RetryPolicySpec | None, path: str, compiler: TemplateCompiler) -> None:
    if retry and retry.max_interval and retry.max_interval.seconds < retry.initial_interval.seconds:
        compiler.report(path, "retry.maxInterval is shorter than retry.initialInterval")
    if retry and not retry.initial_interval.seconds:
        compiler.report(path, "retry.initialInterval must be more than zero")


def _retry_when(
    kind: str, retry: StepRetry | None, path: str, compiler: TemplateCompiler, is_step: bool
) -> Value | None:
    """A compensation may run after its group has ended, when the step's variables are gone."""

    def check(read: list[str]) -> str | None:
        match read:
            case ["attempt" | "attemptDuration" | "error"] | ["error", "message" | "type" | "exitCode"]:
                return None
            case ["attempt" | "attemptDuration" | "error", *_]:
                return "retry.when has attempt, attemptDuration, error.message, error.type and error.exitCode"
        if not is_step:
            return "a compensation's retry.when sees only attempt, attemptDuration and error"
        problem = compiler.check_read(read)
        return problem and f"{problem}; retry.when also has attempt, attemptDuration and error"

    if retry is None or retry.when is None:
        return None
    if kind in _ENGINE_RETRIES:
        compiler.report(path, f"is not for an {kind} step; use nonRetryableErrors, or retry a group around the step")
    return compiler.checking(check).condition(retry.when, path, "error.exitCode == 2")


def timeout_seconds(timeout: Duration | None, path: str, compiler: TemplateCompiler) -> float | None:
    if timeout and timeout.seconds < 0.001:
        compiler.report(path, "must be at least 1ms; leave it out for the default")
    return timeout.seconds if timeout else None


def wake_time(text: str, now: float) -> float:
    """When a sleep ends, in seconds since the epoch. Raises ValueError."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        # The difference of two times may be negative. Such a sleep ends at once.
        seconds = Duration.parse(text.removeprefix("-")).seconds
        return now if text.startswith("-") else now + seconds
    if moment.tzinfo is None:
        raise ValueError(f"{text} needs a time zone, as in 2030-01-01T09:00:00Z")
    return moment.timestamp()


def _arguments(kind: str, detail: Any, path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    def texts(*fields: str) -> dict[str, Any]:
        return {name: compiler.text(getattr(detail, name), f"{path}.{to_camel(name)}") for name in fields}

    if kind == "set":
        return {"value": compiler.value(detail, path)}
    if kind == "steps":
        return {}
    match detail:
        case model.ActivityAction():
            return {**texts("name", "task_queue", "namespace"), "args": _args(detail, path, compiler)}
        case model.WorkflowAction(definition_ref=child):
            if bool(detail.name) == bool(child):
                compiler.report(path, "needs exactly one of name and definitionRef")
            if child and detail.namespace is not None:
                compiler.report(f"{path}.namespace", "a definition runs only in its own namespace; use name")
            if child and detail.args is not None:
                compiler.report(f"{path}.args", "a definition takes one input")
            fields = texts("name", "task_queue", "namespace", "workflow_id")
            return {
                **fields,
                "definition": _definition_key(child, path, compiler),
                "args": _args(detail, path, compiler),
                "grace_seconds": timeout_seconds(detail.grace_period, f"{path}.gracePeriod", compiler),
            }
        case model.HttpAction():
            return request_template(detail, path, compiler)
        case container_model.JobAction() | container_model.ScriptAction() | container_model.ServiceAction():
            return pod_arguments(detail, path, compiler)
        case container_model.VolumeAction():
            return volume_arguments(detail, path, compiler)
        case container_model.ResourceAction():
            return resource_arguments(detail, path, compiler)
        case model.UseAction():
            key = _definition_key(detail.definition_ref, path, compiler)
            input = compiler.value(detail.input, f"{path}.input")
            return {"template": detail.template, "definition": key, "input": input}
        case model.WaitForSignalAction(default=None):
            return texts("name")
        case model.WaitForSignalAction():
            return {**texts("name"), "default": compiler.value(detail.default, f"{path}.default")}
        case model.SignalAction():
            args = [] if detail.input is None else [compiler.value(detail.input, f"{path}.input")]
            return {**texts("name", "namespace", "workflow_id"), "args": args}
        case model.FailAction():
            return texts("message", "type")
    until = compiler.text(detail, path)
    if isinstance(until, str):
        try:
            wake_time(until, 0)
        except ValueError as error:
            compiler.report(path, str(error))
    return {"until": until}


def _definition_key(reference: model.ChildDefinition | None, path: str, compiler: TemplateCompiler) -> str | None:
    if reference is None:
        return None
    for part, text in (("name", reference.name), ("namespace", reference.namespace or "")):
        if "${" in text:
            compiler.report(f"{path}.definitionRef.{part}", "cannot be an expression: it is read before the run")
    if compiler.spec.shared and not reference.namespace:
        compiler.report(f"{path}.definitionRef", "needs a namespace, since a shared definition runs in any namespace")
    return reference.key


def _args(call: model.CallOptions, path: str, compiler: TemplateCompiler) -> Any:
    if call.input is None:
        return compiler.value(call.args or [], f"{path}.args")
    if call.args is not None:
        compiler.report(path, "has both input and args; keep one")
    return [compiler.value(call.input, f"{path}.input")]
