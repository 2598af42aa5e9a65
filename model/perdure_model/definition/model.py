"""The spec of a WorkflowDefinition."""

from typing import Literal

from pydantic import Field, JsonValue

from perdure_model.base import Duration, Model, RetryPolicySpec

MAX_PARALLEL = 1000
STEP_NAME = r"^[A-Za-z][A-Za-z0-9_-]{0,62}$"


class AttemptOptions(Model):
    timeout: Duration | None = None
    """The time limit for one attempt. By default, 5m for activity and http, and no limit for the rest."""
    retry: RetryPolicySpec | None = None
    """When to try again. By default, activity and http have three attempts, and the rest have one."""


class CallOptions(AttemptOptions):
    input: JsonValue = None
    """The one argument. Any JSON value, with expressions."""
    args: list[JsonValue] | None = None
    """Several arguments, instead of input."""
    task_queue: str | None = None
    """The queue whose workers run it. By default, this run's, or a child definition's own."""
    namespace: str | None = None
    """Another namespace to run it in, whose WorkflowAccessPolicy must allow that."""


class ActivityAction(CallOptions):
    """A call of an activity, in any language."""

    name: str = Field(min_length=1)
    """The activity's type."""


class ChildDefinition(Model):
    """A WorkflowDefinition in the same namespace."""

    name: str = Field(min_length=1)
    """Its name."""


class WorkflowAction(CallOptions):
    """A child workflow."""

    name: str | None = None
    """The type of a workflow that is written in code."""
    definition_ref: ChildDefinition | None = None
    """A definition to run, instead of name. It is read when the parent starts."""
    workflow_id: str | None = None
    """The child's id. By default it is made of the parent's id, the step's name and the item's index."""
    grace_period: Duration | None = None
    """How long the child may take to clean up once a timeout has canceled it. Then it is ended. By default, as long as
    it had to run, but at least 10s and at most 10m."""


class HttpAction(AttemptOptions):
    """An HTTP request. Its output has status, headers and body. ${secrets.NAME.KEY} puts a Secret's value in."""

    url: str = Field(min_length=1)
    """Where to send it. Values are percent-encoded, except one that begins the URL."""
    method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"] = "GET"
    """The method. POST and PATCH are sent once, unless retry is set."""
    headers: dict[str, str] | None = None
    """Request headers. Idempotency-Key is added, unless it is given."""
    body: JsonValue = None
    """A string is sent as it is, and any other value as JSON."""
    allowed_hosts: list[str] | None = Field(default=None, min_length=1, max_length=100)
    """The only hosts that it may call, as in api.example.com, *.example.com or http://billing:8080. The scheme is https
    unless one is given. Required if the step uses a Secret and an expression chooses the host."""


class JobAction(AttemptOptions):
    """A Kubernetes Job. Its output is the JSON that the first container writes to /dev/termination-log."""

    template: dict[str, JsonValue]
    """A pod template, with expressions."""
    ttl_seconds_after_finished: int = Field(default=3600, ge=0, le=2**31 - 1)
    """How long the Job and its logs are kept once the run has recorded its outcome."""


class WaitForSignalAction(AttemptOptions):
    """A wait for a signal. Its output is the signal's payload."""

    name: str = Field(min_length=1)
    """The signal's name."""


class SignalAction(AttemptOptions):
    """A signal to another workflow."""

    workflow_id: str = Field(min_length=1)
    """The workflow to signal."""
    namespace: str | None = None
    """Its namespace, if that is another. A WorkflowAccessPolicy there must allow the signal."""
    name: str = Field(min_length=1)
    """The signal's name."""
    input: JsonValue = None
    """The signal's payload."""


class FailAction(Model):
    """A deliberate failure."""

    message: str = Field(min_length=1)
    """What went wrong."""
    type: str = "Failed"
    """The error's type, for callers to tell failures apart."""


class ActionSpec(Model):
    """Something to do: exactly one of activity, workflow, http, job, sleep, waitForSignal, signal and fail."""

    activity: ActivityAction | None = None
    """Calls an activity."""
    workflow: WorkflowAction | None = None
    """Runs a child workflow, and waits for its result."""
    http: HttpAction | None = None
    """Sends an HTTP request."""
    job: JobAction | None = None
    """Runs a pod to completion, as a Kubernetes Job."""
    sleep: str | None = None
    """Waits for a duration such as 30s, or until a time in RFC 3339 form."""
    wait_for_signal: WaitForSignalAction | None = None
    """Waits for a signal."""
    signal: SignalAction | None = None
    """Signals another workflow."""
    fail: FailAction | None = None
    """Fails."""
    timeout: Duration | None = None
    """The total time limit, including retries and any wait for a worker. With forEach, for each item."""
    retry: RetryPolicySpec | None = None
    """When to try again. By default, activity and http have three attempts, and the rest have one."""


class ForEach(Model):
    """Repetition over a list. Expressions see item and index."""

    items: JsonValue
    """A list, or an expression that gives one."""
    parallelism: int = Field(default=10, ge=1, le=MAX_PARALLEL)
    """How many items run at once."""


class StepSpec(ActionSpec):
    """One step: exactly one of activity, workflow, http, job, sleep, waitForSignal, signal and fail."""

    name: str = Field(pattern=STEP_NAME)
    """Unique in the definition. Later steps read steps.NAME.output, .state and .error."""
    depends_on: list[str] | None = None
    """The steps that must finish first. By default, the one before; [] starts at once."""
    when: str | None = None
    """An expression. If it is false, the step is skipped and its output is null."""
    for_each: ForEach | None = None
    """Runs the step for each item of a list. The output is a list, in the items' order."""
    continue_on_error: bool = False
    """Lets the run continue if this step, or one of its items, fails."""
    compensate: ActionSpec | None = None
    """Undoes the step if the run fails, times out or is cancelled. It runs even if the step only started."""


class DefinitionSpec(Model):
    """A workflow as steps. In its strings, ${...} is a CEL expression and $${ is a plain ${."""

    version: str | None = Field(default=None, max_length=253)
    """A label for this version of the steps. An execution can wait for it."""
    task_queue: str | None = None
    """The queue whose workers run it, unless the execution names another."""
    input_schema: dict[str, JsonValue] | None = None
    """A JSON Schema that the input must match. Its defaults fill in what is missing."""
    timeout: Duration | None = None
    """The time limit for the steps. After it they are stopped and compensated, and finally runs."""
    steps: list[StepSpec] = Field(min_length=1, max_length=5000)
    """The steps. They run in order, unless they have dependsOn."""
    finally_: list[StepSpec] | None = Field(default=None, alias="finally", max_length=100)
    """Steps that run last, however the others ended. They see run.outcome and run.failure."""
    output: JsonValue = None
    """The run's result. Any JSON value, with expressions."""
