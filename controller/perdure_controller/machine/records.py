"""Turning a run's changes into records, and records back into a run."""

from collections.abc import Callable, Iterable

from temporalio.api.common.v1 import Memo, SearchAttributes
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent

from perdure_controller.machine import deadlines, history, history_limits, permits
from perdure_controller.machine.state import DURABLE_FIELDS, Effects, Run, close_policy_key
from perdure_protocol.proto.records_pb2 import Inheritance, Record, Snapshot


def _shared_scalars(message: type[Inheritance | Snapshot]) -> list[str]:
    """The durable fields that the message stores unchanged, under the same name."""
    shared = [name for name in DURABLE_FIELDS if name in message.DESCRIPTOR.fields_by_name]
    return [name for name in shared if isinstance(getattr(message(), name), int | float | str | bytes)]


_INHERITED_SCALARS = _shared_scalars(Inheritance)
_SNAPSHOT_SCALARS = _shared_scalars(Snapshot)


class MissingRecord(Exception):
    """The records do not make up a run."""


def finish_record(
    run: Run, sign: Callable[[bytes, bool], bytes] = lambda body, has_events: body
) -> tuple[Record, bytes]:
    """Ends the open record, and returns it with its bytes."""
    record, run.record = run.record or Record(), None
    run.version = record.version = run.version + 1
    # The run switches to the record's copy, because a long-lived protobuf message leaks arena memory as it changes.
    progress = record.progress
    progress.CopyFrom(run.progress)
    run.progress = progress
    if run.task is not None:
        record.workflow_task.CopyFrom(run.task)
    for id, activity in run.changed_activities.items():
        if id in run.activities:
            copy = record.activities.add()
            copy.CopyFrom(activity.progress)
            activity.progress = copy
    run.changed_activities.clear()
    has_events = len(record.events) > 0
    body = sign(record.SerializeToString(deterministic=True), has_events)
    if has_events:
        run.history_bytes += len(body)
    run.open_record_bytes = 0
    return record, body


def snapshot(run: Run, index_keys: Iterable[bytes] = ()) -> Record:
    """One record that replaces all those finished so far."""
    kept = [
        run.start,
        *(activity.scheduled for activity in run.activities.values()),
        *(timer.started for timer in run.timers.values()),
        *(event for child in run.children.values() for event in (child.initiated, child.started) if event),
        *run.outbox.values(),
        *([run.close] if run.close else []),
    ]
    by_id = {event.event_id: event for event in kept if event.event_id}
    # Applying the kept events puts these keys back in the outbox, so those already answered go in `delivered`.
    outbox_keys = [*run.children, *map(close_policy_key, run.children), *([run.close.event_id] if run.close else [])]
    if run.is_copy:
        outbox_keys += [child.started.event_id for child in run.children.values() if child.started]
    return Record(
        version=run.version,
        events=[by_id[id] for id in sorted(by_id)],
        buffered=run.buffered,
        progress=run.progress,
        workflow_task=run.task,
        activities=[activity.progress for activity in run.activities.values()],
        delivered=[id for id in outbox_keys if id not in run.outbox],
        inheritance=Inheritance(
            request_digests=run.request_digests,
            update_digests=run.earlier_updates,
            **{name: getattr(run, name) for name in _INHERITED_SCALARS},
        ),
        snapshot=Snapshot(
            **{name: getattr(run, name) for name in _SNAPSHOT_SCALARS},
            memo=Memo(fields=run.memo),
            search_attributes=SearchAttributes(indexed_fields=run.search_attributes),
            priority=run.priority,
            updates=run.updates.values(),
            index_keys=index_keys,
        ),
    )


def restore(run: Run, records: Iterable[tuple[Record, int]]) -> None:
    """Rebuilds a new `Run` from its records and their sizes, oldest first."""
    missing = 0
    for record, size in records:
        if not record.HasField("snapshot"):
            if record.events and record.events[0].event_id != run.next_event_id:
                raise MissingRecord(f"event {run.next_event_id} is missing.")
            if record.version != run.version + 1:
                missing = missing or run.version + 1
        _apply_record(run, record)
        if record.HasField("snapshot"):
            _apply_snapshot(run, record.snapshot)
        elif record.events:
            run.history_bytes += size
            run.next_event_id = record.events[-1].event_id + 1
    # A closed run needs only its events, and loses its other records when it is packed.
    if (missing and run.close is None) or run.next_event_id == 1:
        raise MissingRecord(f"record {missing or 1} is missing.")
    deadlines.arm(run, run.activities.values())
    run.buffered_bytes = sum(event.ByteSize() for event in run.buffered)
    for activity in run.activities.values():
        history_limits.count_heartbeat(run, activity)
    run.queued = permits.next_awaited(run) is not None
    run.effects = Effects()


def init_placeholder(run: Run) -> None:
    """Gives a new `Run` enough state to be described, in place of a run whose records cannot be read."""
    history.apply(run, HistoryEvent(event_id=1, event_type=EventType.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED))


def _apply_record(run: Run, record: Record) -> None:
    run.version = record.version
    run.set_time(record.progress.time)
    if record.HasField("inheritance"):
        for name in _INHERITED_SCALARS:
            setattr(run, name, getattr(record.inheritance, name))
        run.request_digests = dict.fromkeys(record.inheritance.request_digests)
        run.earlier_updates = list(record.inheritance.update_digests)
    for event in record.events:
        history.apply(run, event)
    if record.buffer_flushed:
        run.buffered.clear()
    for event in record.buffered:
        run.buffered.append(event)
        history.apply(run, event)
    for progress in record.activities:
        if activity := run.activities.get(progress.scheduled_event_id):
            activity.progress = progress
    for id in record.delivered:
        run.outbox.pop(id, None)
    run.progress = record.progress
    run.task = record.workflow_task if record.HasField("workflow_task") else None


def _apply_snapshot(run: Run, state: Snapshot) -> None:
    for name in _SNAPSHOT_SCALARS:
        setattr(run, name, getattr(state, name))
    run.memo = dict(state.memo.fields)
    run.search_attributes = dict(state.search_attributes.indexed_fields)
    run.priority = state.priority
    run.updates = {update.id: update for update in state.updates}
