"""Turns what a workflow's transitions have changed into writes: records, indexes and summaries."""

from collections import Counter, defaultdict

from perdure_cluster.store import Put, prefix_end
from perdure_controller.host import deduplication
from perdure_controller.host.placement import Placement
from perdure_controller.host.residents import Recent, Resident, Workflow
from perdure_controller.machine import deadlines, describing, places, records, transfer
from perdure_controller.machine.state import Run
from perdure_controller.machine.transfer import Queue
from perdure_controller.storage.layout import (
    CHUNKS,
    GRANTED,
    HELD,
    STATE,
    WAITING,
    RunKeys,
    events_name,
    gate_of,
    loan_name,
    place_name,
    running_prefix,
    state_name,
)
from perdure_controller.storage.values import Writes
from perdure_protocol.limits import MIB
from perdure_protocol.proto.records_pb2 import BacklogEntry, Head
from perdure_protocol.proto.roles_pb2 import Task
from perdure_protocol.protos import nanos, urgency

_RECORDS_PER_SNAPSHOT = 500
_BYTES_PER_SNAPSHOT = 8 * MIB
_LARGEST_SUMMARY_BYTES = 64 << 10
# A run stays in memory if its index entries would crowd a transaction.
_MOST_BACKLOG_ENTRIES = 16
_MOST_BACKLOG_BYTES = MIB // 4


def seal(workflow: Workflow, writes: Writes, placement: Placement, now: int) -> Writes:
    if workflow.receipts.unsaved:
        deduplication.write_receipts(workflow, writes, now)
    current = workflow.runs.get(workflow.head.run_id) if workflow.head else None
    if current in workflow.changed and (workflow.place_keys or current.run.progress.places):
        _write_places(workflow, () if current.purged else place_keys(current.run), writes)
    for resident in workflow.changed:
        if resident.purged:
            _purge(resident, writes, now)
            continue
        index = _index(resident, placement)
        _write_records(resident, writes, index)
        _reindex(resident, writes, index)
        if resident.summary_stale and (resident.summary_wanted or resident.resting):
            _write_summary(resident, writes)
        while resident.rewrites:
            write = resident.rewrites.pop()
            if isinstance(write, Put):
                writes.put(write.key, write.value)
            else:
                writes.delete(*write)
    if workflow.head_changed and workflow.head is not None:
        workflow.head_changed = False
        if workflow.head.run_id:
            writes.put(workflow.keys.head, workflow.head.SerializeToString())
        else:
            writes.delete(workflow.keys.head)
    return writes


def closed_key(run: Run, keys: RunKeys) -> bytes:
    return keys.closed(describing.status(run), nanos(run.close.event_time) if run.close else 0)


def place_keys(run: Run) -> tuple[bytes, ...]:
    if run.close is not None:
        return ()
    keys = []
    awaited = places.awaited(run)
    for place in run.progress.places:
        if place.held or place == awaited:
            state = HELD if place.held else WAITING
            keys.append(state + place_name(run, place))
            if (place.borrowed or not place.held) and (loan := loan_name(run, place)):
                keys.append(state + loan)
    return tuple(keys)


def _write_places(workflow: Workflow, wanted: tuple[bytes, ...], writes: Writes) -> None:
    for key in (*workflow.place_keys, *wanted):
        if key not in wanted or key not in workflow.place_keys:
            place = key.removeprefix(WAITING).removeprefix(HELD)
            workflow.moved_gates.append(gate_of(place))
            if key in wanted:
                writes.put(key, b"")
                continue
            writes.delete(key)
            if key.startswith(WAITING):
                # It may have been granted without the run's knowing.
                writes.delete(GRANTED + place)
    workflow.place_keys = wanted


def _index(resident: Resident, placement: Placement) -> dict[bytes, bytes]:
    keys, run = resident.keys, resident.run
    if run.close is not None:
        resident.resting = not run.outbox and not run.progress.HasField("purge")
        return {closed_key(run, keys) if resident.resting else keys.active: b""}
    # A held run has no entries that would wake it.
    if run.held:
        resident.resting = False
    if resident.resting:
        backlog = _backlog(run, keys, placement)
        if len(backlog) <= _MOST_BACKLOG_ENTRIES and sum(map(len, backlog.values())) <= _MOST_BACKLOG_BYTES:
            due = deadlines.earliest(run)
            return backlog | ({keys.due(due): b""} if due else {})
        resident.resting, resident.cannot_rest_at = False, run.progress.transitions
    return {keys.active: b""}


def _backlog(run: Run, keys: RunKeys, placement: Placement) -> dict[bytes, bytes]:
    by_queue: dict[Queue, list[Task]] = defaultdict(list)
    for queue, task in placement.waiting(run):
        # A sticky task has a deadline, which moves it to the ordinary queue.
        if not queue.sticky:
            by_queue[queue].append(task)
    running = Counter(transfer.running(run))
    return {running_prefix(queue) + keys.path: b"%d" % count for queue, count in running.items()} | {
        keys.backlog(queue, min(tasks, key=lambda task: (urgency(task.priority), task.scheduled_at))): (
            BacklogEntry(tasks=tasks).SerializeToString()
        )
        for queue, tasks in by_queue.items()
    }


def _write_records(resident: Resident, writes: Writes, index: dict[bytes, bytes]) -> None:
    run, keys = resident.run, resident.keys
    parks = resident.resting and run.close is None
    if run.record is None and not parks:
        return
    record, body = records.seal(run, resident.chain.sign)
    if tip := resident.chain.tip(run.version):
        writes.put(keys.tip, tip)
    resident.bytes_since_snapshot += len(body)
    if events := record.events:
        resident.recent.append(Recent(run.next_event_id - len(events), body))
        resident.recent_bytes += len(body)
        writes.put_record(keys, events_name(run.next_event_id - 1), body)
    # A snapshot costs as much as the state is large, so the larger the state, the rarer they are.
    overdue = run.version - resident.snapshot_version >= _RECORDS_PER_SNAPSHOT + len(run.activities) + len(run.timers)
    # Without one at its close, every look at a large run would read its whole history. A full store has no room for it.
    closes = run.close is not None and not run.held
    if parks or overdue or (resident.bytes_since_snapshot >= _BYTES_PER_SNAPSHOT and (closes or not events)):
        name = state_name(run.version)
        snapshot = records.snapshot(run, index if parks else ()).SerializeToString()
        writes.put_record(keys, name, resident.chain.sign(snapshot, is_link=False))
        resident.stale_state_blobs, resident.has_state_blobs = resident.has_state_blobs, False
        writes.delete(keys.prefix + STATE, keys.prefix + name)
        writes.delete(keys.prefix + CHUNKS + STATE, keys.prefix + CHUNKS + name)
        resident.snapshot_version, resident.bytes_since_snapshot = run.version, 0
    elif not events:
        writes.put_record(keys, state_name(run.version), body)
    if writes.blobs:
        resident.has_state_blobs |= any(f"/{STATE.decode()}" in name for name in writes.blobs)


def _reindex(resident: Resident, writes: Writes, index: dict[bytes, bytes]) -> None:
    for key in resident.indexed:
        if key not in index:
            writes.delete(key)
    for key, value in index.items():
        if value or key not in resident.indexed:
            writes.put(key, value)
    resident.indexed = tuple(index)


def _write_summary(resident: Resident, writes: Writes) -> None:
    summary = describing.summary(resident.run)
    body = summary.SerializeToString()
    if len(body) > _LARGEST_SUMMARY_BYTES:
        # Describe still has the memo. Search attributes are bounded where they are set.
        summary.ClearField("memo")
        body = summary.SerializeToString()
    writes.put(resident.keys.summary, body)
    resident.summary_stale = resident.summary_wanted = False


def _purge(resident: Resident, writes: Writes, now: int) -> None:
    workflow, keys = resident.workflow, resident.keys
    resident.erased = True
    writes.delete(keys.prefix, prefix_end(keys.prefix))
    writes.delete(keys.summary)
    _reindex(resident, writes, {})
    if workflow.head is not None:
        deduplication.delete_receipts(workflow, workflow.head, resident.run, writes, now)
        if workflow.head.run_id == resident.run.run_id:
            workflow.head, workflow.head_changed = Head(), True
