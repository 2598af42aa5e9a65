"""The state of one run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from google.protobuf.timestamp_pb2 import Timestamp
from temporalio.api.common.v1 import Payload, Priority, WorkflowExecution
from temporalio.api.history.v1 import (
    ActivityTaskScheduledEventAttributes,
    HistoryEvent,
    WorkflowExecutionStartedEventAttributes,
)
from temporalio.api.query.v1 import WorkflowQuery, WorkflowQueryResult
from temporalio.api.update.v1 import Outcome, Request
from temporalio.api.workflowservice.v1 import RespondWorkflowTaskCompletedRequest

from perdure_controller.machine.activity_options import ResolvedActivityOptions
from perdure_protocol.conversions import timestamp
from perdure_protocol.errors import NotFound
from perdure_protocol.limits import RunLimits
from perdure_protocol.proto.records_pb2 import (
    ActivityProgress,
    Progress,
    Receipts,
    Record,
    UpdateProgress,
    WorkflowTask,
)
from perdure_protocol.storage_limit import storage_limit
from perdure_protocol.tuning import DEFAULT_TUNING

_DEFAULT_LIMITS = RunLimits()
_NEVER = Timestamp()
_NO_RECEIPTS: Mapping[bytes, Receipts] = {}


@dataclass(slots=True)
class ActivityState:
    # Of its scheduled event.
    id: int
    scheduled: HistoryEvent
    options: ActivityTaskScheduledEventAttributes
    resolved_options: ResolvedActivityOptions
    progress: ActivityProgress
    # Of the workers that may run it.
    namespace: str
    # The time of its entry in the run's deadlines.
    armed: int = field(default=0, compare=False)


@dataclass(slots=True)
class TimerState:
    started: HistoryEvent
    fires_at: int


@dataclass(slots=True)
class ChildState:
    initiated: HistoryEvent
    started: HistoryEvent | None = None


@dataclass(slots=True, eq=False)
class QueryState:
    request: WorkflowQuery
    size: int
    result: WorkflowQueryResult | None = None
    offered: bool = False


@dataclass(slots=True, eq=False)
class AdmittedUpdate:
    """An update that no worker has accepted yet. It leaves no trace unless one does."""

    request: Request
    size: int
    sent: bool = False
    rejection: Outcome | None = None


class Run:
    """Fields up to `record` are durable. Pending things are keyed by the id of the event that began them."""

    start: HistoryEvent
    options: WorkflowExecutionStartedEventAttributes
    priority: Priority
    # From `options`, for speed.
    workflow_type: str
    task_queue: str
    run_timeout: int
    task_timeout: int

    def __init__(self, namespace: str, workflow_id: str, run_id: str) -> None:
        self.namespace = namespace
        self.workflow_id = workflow_id
        self.run_id = run_id
        self.version = 0
        self.next_event_id = 1
        self.history_bytes = 0
        self.close: HistoryEvent | None = None
        self.progress = Progress()
        self.task: WorkflowTask | None = None
        self.activities: dict[int, ActivityState] = {}
        self.activity_ids: dict[str, int] = {}
        self.timers: dict[int, TimerState] = {}
        self.timer_ids: dict[str, int] = {}
        self.children: dict[int, ChildState] = {}
        self.updates: dict[str, UpdateProgress] = {}
        self.buffered: list[HistoryEvent] = []
        # What other runs must be told. A negative key asks for a child's parent-close policy.
        self.outbox: dict[int, HistoryEvent] = {}
        self.memo: dict[str, Payload] = {}
        self.search_attributes: dict[str, Payload] = {}
        self.start_request_id = ""
        self.request_digests: dict[bytes, None] = {}
        self.earlier_updates: list[bytes] = []
        self.cancel_requested = False
        self.paused = False
        self.queued = False
        self.depth = 0

        # What the next commit will add.
        self.record: Record | None = None
        self.changed_activities: dict[int, ActivityState] = {}

        # Lost with the host, and then asked for again by their callers.
        self.queries: dict[str, QueryState] = {}
        self.admitted: dict[str, AdmittedUpdate] = {}
        self.pages: list[RespondWorkflowTaskCompletedRequest] = []
        self.pages_bytes = 0

        # What counts toward the history's limit and is not in `history_bytes`. A load works these out again.
        self.open_record_bytes = 0
        self.buffered_bytes = 0
        self.heartbeat_bytes: dict[int, int] = {}

        # Why the host holds the run back for lack of space, if it does. It starts no task and fires no deadline.
        self.held_back = ""

        # Read, and cleared, by the host after a transition.
        self.effects = Effects()

        # A heap of (time, event id) for timers and activities. Entries are checked against the state when due.
        self.deadlines: list[tuple[int, int]] = []
        self.now = 0
        self.limits = _DEFAULT_LIMITS
        self.tuning = DEFAULT_TUNING
        # The workflow id's recent requests, by digest. The host keeps them.
        self.receipts: Mapping[bytes, Receipts] = _NO_RECEIPTS
        self.event_time = _NEVER

    @property
    def execution(self) -> WorkflowExecution:
        return WorkflowExecution(workflow_id=self.workflow_id, run_id=self.run_id)

    @property
    def is_copy(self) -> bool:
        """A reset or a rerun made it."""
        return self.options.original_execution_run_id not in ("", self.run_id)

    def is_related_to(self, other: "Run") -> bool:
        """Whether both go back to one start. Otherwise they have only the workflow id in common."""
        return self.options.first_execution_run_id == other.options.first_execution_run_id

    def origin_run_id(self, event_id: int) -> str:
        """The run that first wrote the event. Other runs know what it asks of them by that run's id."""
        return next(
            (each.run_id for each in self.progress.branch_ancestors if event_id <= each.last_event_id), self.run_id
        )

    def advance_to(self, now: int) -> None:
        """A run's time never goes back, though hosts' clocks differ."""
        latest = self.progress.time
        self.set_time(now if now > latest else latest)

    def set_time(self, now: int) -> None:
        self.now, self.event_time = now, timestamp(now)

    def change(self) -> Record:
        """Marks the run as changed. Whatever alters durable state calls this."""
        self.effects.changed = True
        if self.record is None:
            self.record = Record()
        return self.record

    def change_activity(self, activity: ActivityState) -> None:
        self.change()
        self.changed_activities[activity.id] = self.effects.activities[activity.id] = activity

    def check_open(self) -> None:
        if self.close is not None:
            raise NotFound("workflow execution already completed")

    def check_not_held_back(self) -> None:
        if self.held_back:
            raise storage_limit(self.held_back)


@dataclass(slots=True)
class Effects:
    changed: bool = False
    # These may have new deadlines, or be ready for a worker.
    workflow_task: bool = False
    activities: dict[int, ActivityState] = field(default_factory=dict)
    # What a list of runs shows has changed.
    summary: bool = False
    successor: Run | None = None
