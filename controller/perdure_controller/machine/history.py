"""Adding events to a run's history, or to the buffer that holds them during a workflow task."""

from typing import Any

from google.protobuf.message import Message
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent

from perdure_controller.machine.appliers import APPLIERS, attributes_of
from perdure_controller.machine.state import Run

_TYPES = {name.removeprefix("EVENT_TYPE_").replace("_", ""): number for name, number in EventType.items()}

# Each kind of attributes gives its event's type, and the field that it goes in.
_KINDS: dict[str, tuple[Any, str]] = {
    field.message_type.name: (_TYPES[field.message_type.name.removesuffix("EventAttributes").upper()], field.name)
    for field in HistoryEvent.DESCRIPTOR.oneofs_by_name["attributes"].fields
    if field.message_type
}

# An outcome names the event that started its work. For a buffered pair, that id is known only at the flush.
_OUTCOMES = {
    EventType.Value(f"EVENT_TYPE_{work}_{how}"): origin
    for work, origin in (("ACTIVITY_TASK", "scheduled_event_id"), ("CHILD_WORKFLOW_EXECUTION", "initiated_event_id"))
    for how in ("COMPLETED", "FAILED", "TIMED_OUT", "CANCELED")
} | {EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_TERMINATED: "initiated_event_id"}
_STARTS = {
    EventType.EVENT_TYPE_ACTIVITY_TASK_STARTED: "scheduled_event_id",
    EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED: "initiated_event_id",
}


def add(run: Run, type_: EventType.ValueType) -> HistoryEvent:
    """Adds an empty event, for the caller to fill in and apply. Unlike `append`, this copies no attributes."""
    record = run.record
    if record is None or not run.effects.changed:
        record = run.change()
    event = record.events.add()
    event.event_id = run.next_event_id
    event.event_type = type_
    event.event_time.CopyFrom(run.event_time)
    run.next_event_id += 1
    return event


def append(run: Run, attributes: Message) -> HistoryEvent:
    type_, field = kind_of(attributes)
    event = add(run, type_)
    getattr(event, field).CopyFrom(attributes)
    if applier := APPLIERS.get(type_):
        applier(run, event)
    return event


def append_copy(run: Run, original: HistoryEvent) -> HistoryEvent:
    event = run.change().events.add()
    event.CopyFrom(original)
    event.event_id = run.next_event_id
    run.next_event_id += 1
    apply(run, event)
    return event


def add_buffered(run: Run, type_: EventType.ValueType) -> HistoryEvent:
    """As `add`, for an event that must wait for the workflow task to end."""
    event = run.change().buffered.add(event_type=type_, event_time=run.event_time)
    run.buffered.append(event)
    return event


def kind_of(attributes: Message) -> tuple[EventType.ValueType, str]:
    return _KINDS[type(attributes).__name__]


def flush(run: Run) -> bool:
    """Gives the buffered events their ids, outcomes last, and says whether there were any."""
    if not run.buffered:
        return False
    waiting, run.buffered = run.buffered, []
    started_ids: dict[int, int] = {}
    for buffered in sorted(waiting, key=lambda event: event.event_type in _OUTCOMES):
        event = append_copy(run, buffered)
        attributes = attributes_of(event)
        if origin := _STARTS.get(event.event_type):
            started_ids[getattr(attributes, origin)] = event.event_id
        elif (origin := _OUTCOMES.get(event.event_type)) and not attributes.started_event_id:
            attributes.started_event_id = started_ids.get(getattr(attributes, origin), 0)
    _mark_buffer_flushed(run)
    return True


def withdraw(run: Run, event: HistoryEvent) -> None:
    """Takes an event out of the buffer. A flush must follow in the same transition."""
    run.buffered.remove(event)
    _mark_buffer_flushed(run)


def discard_buffer(run: Run) -> None:
    """For a closing run, whose buffer holds only events that its last commands triggered."""
    if run.buffered:
        run.buffered = []
        _mark_buffer_flushed(run)


def apply(run: Run, event: HistoryEvent) -> None:
    if applier := APPLIERS.get(event.event_type):
        applier(run, event)


def _mark_buffer_flushed(run: Run) -> None:
    record = run.change()
    record.ClearField("buffered")
    record.buffer_flushed = True
    run.open_record_bytes += run.buffered_bytes
    run.buffered_bytes = 0
