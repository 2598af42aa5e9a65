"""The state of one run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from msgspec import Struct
from temporalio.api.common.v1 import Callback, Payload, Priority, WorkflowExecution
from temporalio.api.history import v1 as events
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.nexus.v1 import Endpoint
from temporalio.api.query.v1 import WorkflowQuery, WorkflowQueryResult
from temporalio.api.update.v1 import Outcome, Request
from temporalio.api.workflowservice.v1 import RespondWorkflowTaskCompletedRequest

from perdure_controller.machine.activity_options import ResolvedActivityOptions
from perdure_controller.machine.facts import ActivityScheduled
from perdure_controller.machine.record_format import (
    ActivityProgress,
    OperationProgress,
    Record,
    StoredItems,
    WorkflowTask,
)
from perdure_protocol.errors import NotFound, ResourceExhausted
from perdure_protocol.limits import RunLimits
from perdure_protocol.proto.records_pb2 import Progress, Receipts, UpdateProgress
from perdure_protocol.standalone import check_not_standalone
from perdure_protocol.storage_limit import storage_limit
from perdure_protocol.tuning import DEFAULT_TUNING, Tuning

# The Nexus endpoint whose operations the engine itself runs. Temporal's SDKs know it by this name.
SYSTEM_ENDPOINT = "__temporal_system"

_DEFAULT_LIMITS = RunLimits()
STAGED = "The run is staged by `perdure import`, and goes on once that has stopped it on its source."
# A callback's outbox key has its event's id in the low bits, and its own number above them.
_EVENT_ID_BITS = 32


@dataclass(slots=True)
class ActivityState:
    # The id of the scheduled event.
    id: int
    scheduled: ActivityScheduled
    resolved_options: ResolvedActivityOptions
    progress: ActivityProgress
    # The namespace whose workers may run the activity.
    namespace: str
    # The time of the activity's entry in `Run.deadlines`, or 0.
    armed: int = field(default=0, compare=False)

    @property
    def options(self) -> events.ActivityTaskScheduledEventAttributes:
        """Shared with other activities, so it is read-only, and has no activity id, input or header."""
        return self.resolved_options.attributes


@dataclass(slots=True)
class TimerState:
    started: HistoryEvent
    fires_at: int


@dataclass(slots=True)
class ChildState:
    initiated: HistoryEvent
    started: HistoryEvent | None = None

    @property
    def options(self) -> events.StartChildWorkflowExecutionInitiatedEventAttributes:
        return self.initiated.start_child_workflow_execution_initiated_event_attributes


@dataclass(slots=True)
class OperationState:
    """A Nexus operation that the run has called, with its events so far."""

    scheduled: HistoryEvent
    progress: OperationProgress
    started: HistoryEvent | None = None
    cancel_requested: HistoryEvent | None = None
    cancel_answered: HistoryEvent | None = None
    # The time of the operation's entry in `Run.deadlines`, or 0.
    armed: int = field(default=0, compare=False)

    @property
    def id(self) -> int:
        return self.scheduled.event_id

    @property
    def options(self) -> events.NexusOperationScheduledEventAttributes:
        return self.scheduled.nexus_operation_scheduled_event_attributes

    @property
    def token(self) -> str:
        """By which the handler knows the operation once it has started."""
        return self.started.nexus_operation_started_event_attributes.operation_token if self.started else ""

    @property
    def has_task(self) -> bool:
        """Whether a handler has yet to answer a request to start the operation, or to cancel it."""
        if self.started is None:
            return self.options.endpoint != SYSTEM_ENDPOINT
        return self.cancel_requested is not None and self.cancel_answered is None

    @property
    def history(self) -> list[HistoryEvent]:
        return [event for event in (self.scheduled, self.started, self.cancel_requested, self.cancel_answered) if event]


class Endpoints:
    """The Nexus endpoints that a run can call. The host overrides these, and answers from memory."""

    def find(self, name: str) -> Endpoint | None:
        return None

    def allows(self, caller: str, namespace: str, name: str) -> bool:
        """Whether the caller's namespace may call SERVICE/OPERATION in the other."""
        return False


_NO_ENDPOINTS = Endpoints()


@dataclass(slots=True, eq=False)
class QueryState:
    request: WorkflowQuery
    size: int
    result: WorkflowQueryResult | None = None
    offered: bool = False
    # A worker has taken the latest offer.
    taken: bool = False


@dataclass(slots=True, eq=False)
class AdmittedUpdate:
    """An update that no worker has accepted yet. It leaves no trace unless one does."""

    request: Request
    size: int
    sent: bool = False
    rejection: Outcome | None = None


def close_policy_key(initiated_event_id: int) -> int:
    """The outbox key of a child's parent-close policy. The event id itself is the key of the child's start."""
    return -initiated_event_id


def is_close_policy_key(key: int) -> bool:
    return key < 0


def callback_key(event_id: int, number: int) -> int:
    """The outbox key of one of the callbacks that an event sets off."""
    return (number + 1) << _EVENT_ID_BITS | event_id


def is_callback_key(key: int) -> bool:
    return key >> _EVENT_ID_BITS > 0


def callback_number(key: int) -> int:
    return (key >> _EVENT_ID_BITS) - 1


class Effects(Struct):
    """What a transition did, for the host to act on."""

    changed: bool = False
    # The workflow task and the activities that may have new deadlines, or be ready for a worker.
    workflow_task: bool = False
    activities: dict[int, ActivityState] = {}
    # The run's visibility summary has changed.
    summary: bool = False
    successor: "Run | None" = None
    # As `activities`, for Nexus operations.
    operations: dict[int, OperationState] | None = None


@dataclass(slots=True, eq=False, repr=False)
class DurableState:
    """Every field that a load must rebuild. The unit tests and the simulation compare each with a reloaded run's.

    To store a new value, add it to `Progress` in records.proto, which a record holds whenever it has changed. A value
    that an applier derives from facts goes here, and also in `Snapshot`, where `records` copies a scalar of the same
    name both ways.
    """

    namespace: str
    workflow_id: str
    run_id: str

    # Set by the first event. The last four are copied from `options`, for speed.
    start: HistoryEvent = field(init=False)
    options: events.WorkflowExecutionStartedEventAttributes = field(init=False)
    priority: Priority = field(init=False)
    workflow_type: str = field(init=False)
    task_queue: str = field(init=False)
    run_timeout: int = field(init=False)
    task_timeout: int = field(init=False)
    # It has no workflow code, and so never a workflow task. See `perdure_protocol.standalone`.
    is_standalone: bool = False

    version: int = 0
    transitions: int = 0
    # The time of the last transition.
    changed_at: int = 0
    # The start of the last workflow task that completed.
    previous_started_event_id: int = 0
    next_event_id: int = 1
    history_bytes: int = 0
    close: HistoryEvent | None = None
    progress: Progress = field(default_factory=Progress)
    task: WorkflowTask | None = None
    # Pending work is keyed by the id of the event that began it.
    activities: dict[int, ActivityState] = field(default_factory=dict)
    activity_ids: dict[str, int] = field(default_factory=dict)
    timers: dict[int, TimerState] = field(default_factory=dict)
    timer_ids: dict[str, int] = field(default_factory=dict)
    children: dict[int, ChildState] = field(default_factory=dict)
    operations: dict[int, OperationState] = field(default_factory=dict)
    updates: dict[str, UpdateProgress] = field(default_factory=dict)
    buffered: list[HistoryEvent] = field(default_factory=list)
    # The events whose messages to other runs await a reply, by event id, `close_policy_key` or `callback_key`.
    outbox: dict[int, HistoryEvent] = field(default_factory=dict)
    # By update id, and under the empty id for the workflow itself.
    callbacks: dict[str, list[Callback]] = field(default_factory=dict)
    memo: dict[str, Payload] = field(default_factory=dict)
    search_attributes: dict[str, Payload] = field(default_factory=dict)
    start_request_id: str = ""
    request_digests: dict[bytes, None] = field(default_factory=dict)
    earlier_updates: list[bytes] = field(default_factory=list)
    cancel_requested: bool = False
    paused: bool = False
    # Waiting for a permit under a concurrency limit, or staged. Such a run starts no task.
    queued: bool = False
    # Being imported, and perhaps still live on its source.
    staged: bool = False
    depth: int = 0
    # The items of streams that no record with events holds yet.
    unsealed_items: list[StoredItems] = field(default_factory=list)


DURABLE_FIELDS = tuple(each.name for each in fields(DurableState))


@dataclass(slots=True, eq=False, repr=False)
class Run(DurableState):
    """A run's durable state, and the state that lives only in its host's memory."""

    # The open record: what the next commit will add.
    record: Record | None = None
    changed_activities: dict[int, ActivityState] = field(default_factory=dict)
    # `progress` as the finished records have it.
    recorded_progress: bytes = b""

    # Requests in flight. If the host is lost, their callers send them again.
    queries: dict[str, QueryState] = field(default_factory=dict)
    admitted: dict[str, AdmittedUpdate] = field(default_factory=dict)
    pages: list[RespondWorkflowTaskCompletedRequest] = field(default_factory=list)
    pages_bytes: int = 0
    # Bytes that count toward the history's limit and are not in `history_bytes`. A load recomputes them.
    open_record_bytes: int = 0
    buffered_bytes: int = 0
    unsealed_bytes: int = 0
    heartbeat_bytes: dict[int, int] = field(default_factory=dict)
    # Why the run is held back for lack of store space, if it is. Such a run starts no task and fires no deadline.
    held_back: str = ""
    # A heap of (time, event id) for timers, activities and operations. Entries are checked against the state when due.
    deadlines: list[tuple[int, int]] = field(default_factory=list)
    # Read, and cleared, by the host after a transition.
    effects: Effects = field(default_factory=Effects)

    # Set by the host.
    now: int = 0
    limits: RunLimits = _DEFAULT_LIMITS
    tuning: Tuning = DEFAULT_TUNING
    endpoints: Endpoints = _NO_ENDPOINTS
    # The workflow id's recent requests, by digest.
    receipts: Mapping[bytes, Receipts] = field(default_factory=dict)

    @property
    def execution(self) -> WorkflowExecution:
        return WorkflowExecution(workflow_id=self.workflow_id, run_id=self.run_id)

    @property
    def is_copy(self) -> bool:
        """Whether a reset or a rerun made this run."""
        return self.options.original_execution_run_id not in ("", self.run_id)

    def is_related_to(self, other: "Run") -> bool:
        """Whether both runs are in one chain. Otherwise they share only the workflow id."""
        return self.options.first_execution_run_id == other.options.first_execution_run_id

    def origin_run_id(self, event_id: int) -> str:
        """The run that first wrote the event. Messages use that run's id, so a copy's are recognised as duplicates."""
        ancestors = self.progress.branch_ancestors
        return next((each.run_id for each in ancestors if event_id <= each.last_event_id), self.run_id)

    def advance_to(self, now: int) -> None:
        """A run's time never goes back, though hosts' clocks differ."""
        self.now = now if now > self.changed_at else self.changed_at

    def change(self) -> Record:
        """Marks the run as changed. Whatever alters durable state calls this."""
        self.effects.changed = True
        if self.record is None:
            self.record = Record(self.next_event_id)
        return self.record

    def change_activity(self, activity: ActivityState) -> None:
        self.change()
        self.changed_activities[activity.id] = self.effects.activities[activity.id] = activity

    def change_operation(self, operation: OperationState) -> None:
        record, effects = self.change(), self.effects
        record.operations, effects.operations = record.operations or {}, effects.operations or {}
        record.operations[operation.id], effects.operations[operation.id] = operation.progress, operation

    def offer_tasks_again(self) -> None:
        self.effects.workflow_task = True
        self.effects.activities.update(self.activities)
        self.effects.operations = dict(self.operations)

    def check_open(self) -> None:
        if self.close is not None:
            raise NotFound(f"{'standalone' if self.is_standalone else 'workflow'} execution already completed")
        if self.staged:
            raise ResourceExhausted(STAGED)

    def check_not_staged(self) -> None:
        """Clients and the outbox send the request again, so it arrives once the run is set going."""
        if self.staged:
            raise ResourceExhausted(STAGED)

    def check_is_workflow(self) -> None:
        if self.is_standalone:
            raise NotFound(f"workflow not found for ID: {self.workflow_id}")

    def check_has_code(self) -> None:
        """A standalone run has no code to answer a query or an update, and no workflow task to go back to."""
        if self.is_standalone:
            check_not_standalone(self.workflow_id)

    def check_not_held_back(self) -> None:
        if self.held_back:
            raise storage_limit(self.held_back)
