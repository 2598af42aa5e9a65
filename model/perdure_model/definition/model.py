"""The spec of a WorkflowDefinition."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, WithJsonSchema

from perdure_model.base import Duration, Model
from perdure_model.definition import container_model
from perdure_model.definition.attempt_options import AttemptOptions, StepDefaults, StepRetry

MAX_PARALLEL = 1000
MAX_STEPS = 5000
MAX_FINAL_STEPS = 100
STEP_NAME = r"^[A-Za-z][A-Za-z0-9_-]{0,62}$"


# A CRD's schema cannot refer to itself, so the API server keeps these objects unchecked, for the operator to check.
_CHECKED_BY_OPERATOR = WithJsonSchema({"type": "object"})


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
    """Another WorkflowDefinition."""

    name: str = Field(min_length=1, pattern="^[^/]*$")
    """Its name."""
    namespace: str | None = Field(default=None, min_length=1, pattern="^[^/]*$")
    """The namespace of a shared definition. Its steps still run in this namespace."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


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


class WaitForSignalAction(AttemptOptions):
    """A wait for a signal. Its output is the signal's payload."""

    name: str = Field(min_length=1)
    """The signal's name."""
    default: JsonValue = None
    """The output if the timeout beside it passes first. Without it, the step then fails."""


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


class UseAction(Model):
    """A call of a template, within this run."""

    template: str = Field(pattern=STEP_NAME)
    """The template's name."""
    definition_ref: ChildDefinition | None = None
    """The definition that has the template, if that is another. It is read when the run starts."""
    input: JsonValue = None
    """What the template sees as input. Any JSON value, with expressions."""


class ActionSpec(Model):
    """Something to do. It has exactly one kind, such as activity, http, job or sleep."""

    activity: ActivityAction | None = None
    """Calls an activity."""
    workflow: WorkflowAction | None = None
    """Runs a child workflow, and waits for its result."""
    http: HttpAction | None = None
    """Sends an HTTP request."""
    job: container_model.JobAction | None = None
    """Runs a pod to completion, as a Kubernetes Job."""
    script: container_model.ScriptAction | None = None
    """Runs a program in a container, as a Kubernetes Job."""
    service: container_model.ServiceAction | None = None
    """Starts a server that lasts as long as the group around the step."""
    volume: container_model.VolumeAction | None = None
    """Creates a volume that lasts as long as the group around the step."""
    resource: container_model.ResourceAction | None = None
    """Changes a Kubernetes object, or waits for one."""
    sleep: str | None = None
    """Waits for a duration such as 30s, or until a time in RFC 3339 form."""
    wait_for_signal: WaitForSignalAction | None = None
    """Waits for a signal."""
    signal: SignalAction | None = None
    """Signals another workflow."""
    fail: FailAction | None = None
    """Fails."""
    set: JsonValue = None
    """Gives this value as the output, with its expressions evaluated."""
    use: UseAction | None = None
    """Runs a template, and gives its output."""
    timeout: Duration | None = None
    """The total time limit, including retries and any wait for a worker. With forEach, for each item."""
    retry: StepRetry | None = None
    """When to try again. By default, activity and http have three attempts, and the rest have one."""


class ForEach(Model):
    """Repetition over a list. Expressions see item and index."""

    items: JsonValue
    """A list, or an expression that gives one."""
    parallelism: int = Field(default=10, ge=1, le=MAX_PARALLEL)
    """How many items run at once."""
    fail_fast: bool = True
    """Whether an item's failure stops the others. If not, the step fails when all have ended."""


class Repeat(Model):
    """Repetition until a condition holds. Expressions see iteration, and the step's latest output."""

    until: str
    """An expression, which is tested after each iteration."""
    every: Duration | None = None
    """The pause between the end of one iteration and the start of the next."""
    limit: int = Field(default=100, ge=0, le=2**31 - 1)
    """The step fails if until is still false after this many iterations. 0 means no limit."""


class Lock(Model):
    """A lock or a semaphore, which all the runs of a namespace share. Steps get it in the order in which they ask."""

    name: str = Field(min_length=1)
    """Its name, with expressions."""
    limit: JsonValue = 1
    """The step waits while this many others hold it. A number from 1 to 1000, or an expression that gives one."""


class Cache(Model):
    """Reuse of the output that the same step gave earlier, in any run of the namespace."""

    key: JsonValue
    """Everything that the output depends on. Any JSON value, with expressions."""
    max_age: Duration | None = None
    """How old an output may be. By default, it is used for as long as the namespace keeps completed runs."""


class StepSpec(ActionSpec):
    """One step. It has exactly one kind, such as activity, http, job, sleep or steps."""

    name: str = Field(pattern=STEP_NAME)
    """Unique in its group. Later steps read steps.NAME.output, .state and .error."""
    depends_on: list[str] | None = None
    """The steps that must finish first. By default, the one before; [] starts at once. With NAME.Succeeded,
    NAME.Failed or NAME.Skipped, this step is skipped unless that one ended so."""
    when: str | None = None
    """An expression. If it is false, the step is skipped and its output is null."""
    for_each: ForEach | None = None
    """Runs the step for each item of a list. The output is a list, in the items' order."""
    repeat: Repeat | None = None
    """Runs the step again until a condition holds. The output is that of the last iteration."""
    fail_when: str | None = None
    """An expression. If it holds once the step has succeeded, the step fails. It sees the step's own output."""
    lock: Lock | None = None
    """A lock or a semaphore to hold while the step runs. With forEach, for each item."""
    cache: Cache | None = None
    """Gives an earlier output with the same key, if there is one, instead of running the step."""
    continue_on_error: bool = False
    """Lets the run continue if this step, or one of its items, fails."""
    compensate: ActionSpec | None = None
    """Undoes the step if the run fails, times out or is cancelled. It runs even if the step only started."""
    steps: list[Annotated["StepSpec", _CHECKED_BY_OPERATOR]] | None = Field(
        default=None, min_length=1, max_length=MAX_STEPS
    )
    """Makes this step a group of these steps, which have the same fields as any other."""
    output: JsonValue = None
    """A group's output. Any JSON value, with expressions."""
    fail_fast: bool = True
    """Whether the failure of one of a group's steps stops the others. If not, those that do not need it go on."""
    finally_: list[Annotated["StepSpec", _CHECKED_BY_OPERATOR]] | None = Field(
        default=None, alias="finally", max_length=MAX_FINAL_STEPS
    )
    """Steps that run after this step or group, however it ended. They see group.outcome and group.failure."""


class TemplateSpec(StepSpec):
    """A step that runs only when another uses it. It sees the input that it is given, and not the caller's steps."""

    input_schema: dict[str, JsonValue] | None = None
    """A JSON Schema that the template's input must match. Its defaults fill in what is missing."""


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
    pod_defaults: container_model.PodSettings | None = None
    """Fields for the pods of all its steps, which a step's own override. Those of container go to each container."""
    step_defaults: StepDefaults | None = None
    """The timeout and the retry of the activity, job and script steps that set none."""
    shared: bool = False
    """Lets every namespace read this definition, run it and use its templates."""
    templates: list[Annotated[TemplateSpec, _CHECKED_BY_OPERATOR]] | None = Field(default=None, max_length=MAX_STEPS)
    """Steps that others call with use. Each has the fields of a step, and may have an inputSchema."""
    steps: list[StepSpec] = Field(default_factory=list, min_length=1, max_length=MAX_STEPS)
    """The steps. They run in order, unless they have dependsOn. Only a library of templates has none."""
    fail_fast: bool = True
    """Whether the failure of a step stops the others. If not, those that do not need it go on; then the run fails."""
    finally_: list[StepSpec] | None = Field(default=None, alias="finally", max_length=MAX_FINAL_STEPS)
    """Steps that run last, however the others ended. They see run.outcome and run.failure."""
    output: JsonValue = None
    """The run's result. Any JSON value, with expressions."""
