"""Facts: what a run's history is made of. `render` turns each into one of Temporal's events, when someone reads it.

The six events of an ordinary step have compact facts, which hold plain values and keep payloads as serialized bytes.
Any other event is an `Event` fact. A fact's event id is given by its place in its record.

Facts are stored as arrays, so a field may only be added at the end, with a default, and a tag is never reused.
"""

from collections.abc import Iterable

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import DecodeError, Message
from msgspec import Struct
from temporalio.api.enums.v1 import EventType, SuggestContinueAsNewReason, TaskQueueKind
from temporalio.api.history.v1 import HistoryEvent

from perdure_protocol.conversions import nanos, serialize, set_time
from perdure_protocol.errors import FailedPrecondition

Events = RepeatedCompositeFieldContainer[HistoryEvent]

_NORMAL = TaskQueueKind.TASK_QUEUE_KIND_NORMAL
_STICKY = TaskQueueKind.TASK_QUEUE_KIND_STICKY
_TASK_SCHEDULED = EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED
_TASK_STARTED = EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED
_TASK_COMPLETED = EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
_ACTIVITY_SCHEDULED = EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED
_ACTIVITY_STARTED = EventType.EVENT_TYPE_ACTIVITY_TASK_STARTED
_ACTIVITY_COMPLETED = EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED


class UnreadableRecord(FailedPrecondition):
    def __init__(self) -> None:
        super().__init__("A record of the run's stored history cannot be read.")


class Compact(Struct, array_like=True, gc=False):
    """Stored as an array of its fields. It must not be part of a reference cycle."""


class Event(Compact, tag=0):
    """An event in Temporal's own form. It may be changed until its record is finished."""

    event: HistoryEvent

    def fill(self, event: HistoryEvent) -> None:
        event.CopyFrom(self.event)


class TaskScheduled(Compact, tag=1):
    time: int
    task_queue: str
    timeout: int
    sticky_queue: str = ""
    attempt: int = 1

    def fill(self, event: HistoryEvent) -> None:
        event.event_type = _TASK_SCHEDULED
        set_time(event.event_time, self.time)
        attributes = event.workflow_task_scheduled_event_attributes
        queue = attributes.task_queue
        if self.sticky_queue:
            queue.name, queue.kind, queue.normal_name = self.sticky_queue, _STICKY, self.task_queue
        else:
            queue.name, queue.kind = self.task_queue, _NORMAL
        set_time(attributes.start_to_close_timeout, self.timeout)
        attributes.attempt = self.attempt


class TaskStarted(Compact, tag=2):
    time: int
    scheduled_event_id: int
    identity: str
    history_bytes: int
    # A SuggestContinueAsNewReason, or 0 if the run need not continue as new.
    suggestion: int = 0
    target_changed: bool = False

    def fill(self, event: HistoryEvent) -> None:
        event.event_type = _TASK_STARTED
        set_time(event.event_time, self.time)
        attributes = event.workflow_task_started_event_attributes
        attributes.scheduled_event_id = self.scheduled_event_id
        attributes.identity = self.identity
        attributes.history_size_bytes = self.history_bytes
        if self.suggestion:
            attributes.suggest_continue_as_new = True
            attributes.suggest_continue_as_new_reasons.append(SuggestContinueAsNewReason.ValueType(self.suggestion))
        if self.target_changed:
            attributes.target_worker_deployment_version_changed = True


class TaskCompleted(Compact, tag=3):
    time: int
    scheduled_event_id: int
    started_event_id: int
    identity: str
    # Any other attributes, such as the worker's version.
    other_attributes: bytes = b""

    def fill(self, event: HistoryEvent) -> None:
        event.event_type = _TASK_COMPLETED
        set_time(event.event_time, self.time)
        attributes = event.workflow_task_completed_event_attributes
        attributes.scheduled_event_id = self.scheduled_event_id
        attributes.started_event_id = self.started_event_id
        attributes.identity = self.identity
        if self.other_attributes:
            attributes.MergeFromString(self.other_attributes)


class ActivityScheduled(Compact, tag=4):
    time: int
    task_completed_event_id: int
    activity_id: str
    # The attributes that are not named here, which many activities share.
    options: bytes
    input: bytes | None = None
    header: bytes | None = None
    # Any other fields of the event itself, such as its user metadata.
    other_fields: bytes = b""

    def fill(self, event: HistoryEvent) -> None:
        event.event_type = _ACTIVITY_SCHEDULED
        set_time(event.event_time, self.time)
        attributes = event.activity_task_scheduled_event_attributes
        attributes.MergeFromString(self.options)
        attributes.workflow_task_completed_event_id = self.task_completed_event_id
        attributes.activity_id = self.activity_id
        if self.input is not None:
            attributes.input.MergeFromString(self.input)
        if self.header is not None:
            attributes.header.MergeFromString(self.header)
        if self.other_fields:
            event.MergeFromString(self.other_fields)

    @property
    def size(self) -> int:
        return len(self.options) + len(self.input or b"") + len(self.header or b"")


class ActivityStarted(Compact, tag=5):
    time: int
    scheduled_event_id: int
    identity: str
    attempt: int = 1
    last_failure: bytes | None = None

    def fill(self, event: HistoryEvent) -> None:
        event.event_type = _ACTIVITY_STARTED
        set_time(event.event_time, self.time)
        attributes = event.activity_task_started_event_attributes
        attributes.scheduled_event_id = self.scheduled_event_id
        attributes.identity = self.identity
        attributes.attempt = self.attempt
        if self.last_failure is not None:
            attributes.last_failure.MergeFromString(self.last_failure)


class ActivityCompleted(Compact, tag=6):
    time: int
    scheduled_event_id: int
    started_event_id: int
    identity: str
    result: bytes

    def fill(self, event: HistoryEvent) -> None:
        event.event_type = _ACTIVITY_COMPLETED
        set_time(event.event_time, self.time)
        attributes = event.activity_task_completed_event_attributes
        attributes.scheduled_event_id = self.scheduled_event_id
        attributes.started_event_id = self.started_event_id
        attributes.identity = self.identity
        attributes.result.MergeFromString(self.result)


Fact = Event | TaskScheduled | TaskStarted | TaskCompleted | ActivityScheduled | ActivityStarted | ActivityCompleted


def render(facts: Iterable[Fact], first_event_id: int, into: Events) -> None:
    """Adds the events of consecutive facts."""
    for event_id, fact in enumerate(facts, first_event_id):
        render_one(fact, event_id, into.add())


def render_one(fact: Fact, event_id: int, event: HistoryEvent) -> HistoryEvent:
    """Fills an empty event. Raises UnreadableRecord."""
    try:
        fact.fill(event)
    except DecodeError:
        raise UnreadableRecord from None
    event.event_id = event_id
    return event


def from_event(event: HistoryEvent) -> Fact:
    """The fact that renders as this event, whoever wrote it. Only what a run keeps as its state is made compact."""
    if event.event_type != _ACTIVITY_SCHEDULED:
        return Event(event)
    given = event.activity_task_scheduled_event_attributes
    return ActivityScheduled(
        nanos(event.event_time),
        given.workflow_task_completed_event_id,
        given.activity_id,
        _without(given, "workflow_task_completed_event_id", "activity_id", "input", "header"),
        serialize(given.input) if given.HasField("input") else None,
        serialize(given.header) if given.HasField("header") else None,
        _without(event, "event_id", "event_type", "event_time", "attributes"),
    )


def _without(message: Message, *names: str) -> bytes:
    rest = type(message)()
    rest.CopyFrom(message)
    for name in names:
        rest.ClearField(name)
    return serialize(rest)
