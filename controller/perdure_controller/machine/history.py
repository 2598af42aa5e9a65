"""Adding events to a run's history, or to the buffer that holds them during a workflow task."""

from typing import Any

from google.protobuf.message import Message
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent

from perdure_controller.machine.applying import APPLIERS, attributes_of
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


def append(run: Run, attributes: Message) -> HistoryEvent:
    type_, field = _KINDS[type(attributes).__name__]
    event = run.change().events.add(
        event_id=run.next_event_id, event_type=type_, event_time=run.event_time, **{field: attributes}
    )
    return _take(run, event, type_)


def append_copy(run: Run, original: HistoryEvent) -> HistoryEvent:
    event = run.change().events.add()
    event.CopyFrom(original)
    event.event_id = run.next_event_id
    return _take(run, event, event.event_type)


def draft(run: Run, attributes: Message, event_id: int = 0) -> HistoryEvent:
    """An event that is not part of the history."""
    type_, field = _KINDS[type(attributes).__name__]
    fields: dict[str, Any] = {field: attributes}
    return HistoryEvent(event_id=event_id, event_type=type_, event_time=run.event_time, **fields)


def buffer(run: Run, attributes: Message) -> HistoryEvent:
    pending = run.change().buffered
    pending.append(draft(run, attributes))
    event = pending[-1]
    run.buffered.append(event)
    apply(run, event)
    return event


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
    _forget_buffer(run)
    return True


def withdraw(run: Run, event: HistoryEvent) -> None:
    """Takes an event out of the buffer. A flush must follow in the same transition."""
    run.buffered.remove(event)
    _forget_buffer(run)


def discard_buffer(run: Run) -> None:
    """For a closing run, whose buffer holds only what its own last commands set off."""
    if run.buffered:
        run.buffered = []
        _forget_buffer(run)


def apply(run: Run, event: HistoryEvent) -> None:
    if applier := APPLIERS.get(event.event_type):
        applier(run, event)


def _take(run: Run, event: HistoryEvent, type_: int) -> HistoryEvent:
    run.next_event_id += 1
    run.recent.append(event)
    if applier := APPLIERS.get(type_):
        applier(run, event)
    return event


def _forget_buffer(run: Run) -> None:
    record = run.change()
    record.ClearField("buffered")
    record.buffer_flushed = True
