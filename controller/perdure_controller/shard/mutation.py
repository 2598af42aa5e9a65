"""Turns a workflow's changes into the writes of one commit: records, index entries and summaries.

`take_changes` finishes the open records, so that later transitions go in the next commit. `build` makes the writes,
and changes nothing. `mark_stored` updates the cache once the writes are durable.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from perdure_cluster.store.interface import Write, prefix_end
from perdure_controller.machine import deadlines, permits, record_format, records, transfer, views
from perdure_controller.machine.state import Run
from perdure_controller.machine.transfer import QueueKey
from perdure_controller.shard import deduplication
from perdure_controller.shard.cached_run import CachedRun, Trigger, WorkflowEntry
from perdure_controller.shard.version_router import VersionRouter
from perdure_controller.storage.layout import (
    CHUNKS,
    GRANTED,
    HELD,
    STATE,
    WAITING,
    RunKeys,
    events_name,
    limit_key_of,
    loan_name,
    permit_name,
    running_prefix,
    state_name,
)
from perdure_controller.storage.values import WriteSet
from perdure_protocol.conversions import nanos, priority_key
from perdure_protocol.limits import MIB
from perdure_protocol.proto.records_pb2 import BacklogEntry
from perdure_protocol.proto.roles_pb2 import Task

_BYTES_PER_SNAPSHOT = 8 * MIB
_MAX_SUMMARY_BYTES = 64 << 10
# A run stays in memory if its index entries would crowd a transaction.
_MAX_BACKLOG_ENTRIES = 16
_MAX_BACKLOG_BYTES = MIB // 4


class RunChange(NamedTuple):
    cached: CachedRun
    # What the commit makes of the run, and the entries that the run then has in the indexes.
    outcome: Trigger
    index_entries: dict[bytes, bytes]
    # The finished record, if there is one, and the range of its event ids.
    record: bytes
    first_event_id: int
    next_event_id: int
    too_large_to_passivate: bool = False


class Changes(NamedTuple):
    runs: list[RunChange]
    # None unless the current run has changed, and has or had permits.
    permit_keys: tuple[bytes, ...] | None
    deduplication_writes: list[Write]


class RunMutation(NamedTuple):
    change: RunChange
    # Each is 0 unless the commit writes a snapshot, or the summary.
    snapshot_version: int = 0
    summary_changes: int = 0
    # Whether the archive holds state records of the run: current ones, and ones that the snapshot replaces.
    has_state_blobs: bool = False
    has_obsolete_blobs: bool = False
    has_rewrites: bool = False


class Mutation(NamedTuple):
    workflow: WorkflowEntry
    writes: WriteSet
    runs: list[RunMutation]
    permit_keys: tuple[bytes, ...] | None
    # The limit keys under which a permit is requested, taken or released.
    limit_keys: list[bytes]


def take_changes(workflow: WorkflowEntry, version_router: VersionRouter, now: int) -> Changes:
    changed, workflow.changed = workflow.changed, {}
    current = workflow.runs.get(workflow.current_execution.run_id) if workflow.current_execution else None
    wanted_permits = None
    if current in changed and (workflow.permit_keys or current.run.progress.permits):
        wanted_permits = () if current.purged else permit_keys(current.run)
    runs, purged = [], []
    for cached in changed:
        if cached.purged:
            purged.append(cached.run)
            runs.append(
                RunChange(cached, Trigger.STORED_DELETED, {}, b"", cached.durable_end_id, cached.run.next_event_id)
            )
        else:
            runs.append(_finish_record(cached, *_index(cached, version_router)))
    return Changes(runs, wanted_permits, deduplication.take_writes(workflow, purged, now))


def build(workflow: WorkflowEntry, changes: Changes, epoch: str, *, archiving: bool) -> Mutation:
    writes = WriteSet(epoch, archiving, workflow.tuning)
    writes.extend(changes.deduplication_writes)
    limit_keys = []
    if changes.permit_keys is not None:
        limit_keys = _write_permits(workflow.permit_keys, changes.permit_keys, writes)
    runs = [_write_run(change, writes) for change in changes.runs]
    return Mutation(workflow, writes, runs, changes.permit_keys, limit_keys)


def mark_stored(mutation: Mutation) -> None:
    if mutation.permit_keys is not None:
        mutation.workflow.permit_keys = mutation.permit_keys
    for stored in mutation.runs:
        change = stored.change
        cached = change.cached
        cached.durable_end_id = change.next_event_id
        cached.index_keys = tuple(change.index_entries)
        cached.has_state_blobs = stored.has_state_blobs
        # A run that has changed during the commit has an open record again, and must stay active.
        if cached.run.record is None or cached.purged:
            cached.advance_phase(change.outcome)
        if stored.snapshot_version:
            cached.snapshot_version, cached.bytes_since_snapshot = stored.snapshot_version, 0
        if stored.summary_changes:
            cached.summary_changes -= stored.summary_changes
            cached.summary_wanted = False
        if stored.has_rewrites:
            cached.rewrites = ()


def closed_key(run: Run, keys: RunKeys) -> bytes:
    return keys.closed(views.status(run), nanos(run.close.event_time) if run.close else 0)


def permit_keys(run: Run) -> tuple[bytes, ...]:
    if run.close is not None:
        return ()
    keys = []
    awaited = permits.next_awaited(run)
    for permit in run.progress.permits:
        if permit.held or permit == awaited:
            state = HELD if permit.held else WAITING
            keys.append(state + permit_name(run, permit))
            if (permit.borrowed or not permit.held) and (loan := loan_name(run, permit)):
                keys.append(state + loan)
    return tuple(keys)


def _write_permits(stored: tuple[bytes, ...], wanted: tuple[bytes, ...], writes: WriteSet) -> list[bytes]:
    """Returns the limit keys that the writes affect."""
    limit_keys = []
    for key in (*stored, *wanted):
        if key in stored and key in wanted:
            continue
        permit = key.removeprefix(WAITING).removeprefix(HELD)
        limit_keys.append(limit_key_of(permit))
        if key in wanted:
            writes.put(key, b"")
        else:
            writes.delete(key)
            if key.startswith(WAITING):
                # The permit may have been granted, with the run not yet told.
                writes.delete(GRANTED + permit)
    return limit_keys


def _index(cached: CachedRun, version_router: VersionRouter) -> tuple[Trigger, dict[bytes, bytes]]:
    """Decides whether the run leaves the active index, and returns its index entries."""
    keys, run = cached.keys, cached.run
    if run.close is not None:
        if not run.outbox and not run.progress.HasField("purge"):
            return Trigger.STORED_PASSIVATED, {closed_key(run, keys): b""}
    # A run that is held back has no index entry that would load it again.
    elif cached.passivated and not run.held_back:
        index = _backlog(run, keys, version_router)
        if len(index) <= _MAX_BACKLOG_ENTRIES and sum(map(len, index.values())) <= _MAX_BACKLOG_BYTES:
            if due := deadlines.earliest(run):
                index[keys.due(due)] = b""
            return Trigger.STORED_PASSIVATED, index
    return Trigger.STORED_ACTIVE, {keys.active: b""}


def _backlog(run: Run, keys: RunKeys, version_router: VersionRouter) -> dict[bytes, bytes]:
    by_queue: dict[QueueKey, list[Task]] = defaultdict(list)
    for queue, task in version_router.waiting(run):
        # A sticky task has a deadline, which moves it to the ordinary queue.
        if not queue.sticky:
            by_queue[queue].append(task)
    running = Counter(transfer.running(run))
    index = {running_prefix(queue) + keys.path: b"%d" % count for queue, count in running.items()}
    for queue, tasks in by_queue.items():
        index[keys.backlog(queue, min(tasks, key=dispatch_order))] = BacklogEntry(tasks=tasks).SerializeToString()
    return index


def dispatch_order(task: Task) -> tuple[int, int]:
    return priority_key(task.priority), task.scheduled_at


def _finish_record(cached: CachedRun, outcome: Trigger, index: dict[bytes, bytes]) -> RunChange:
    run, body = cached.run, b""
    # Passivating an open run takes a snapshot, which needs a version of its own.
    if run.record is not None or (outcome is Trigger.STORED_PASSIVATED and run.close is None):
        record, body = records.finish_record(run, cached.chain.sign)
        cached.bytes_since_snapshot += len(body)
        if record.has_events:
            cached.add_recent(cached.durable_end_id, body)
    too_large = outcome is Trigger.STORED_ACTIVE and cached.passivated and run.close is None and not run.held_back
    return RunChange(cached, outcome, index, body, cached.durable_end_id, run.next_event_id, too_large)


def _write_run(change: RunChange, writes: WriteSet) -> RunMutation:
    cached = change.cached
    if change.outcome is Trigger.STORED_DELETED:
        _write_index(cached.index_keys, {}, writes)
        writes.delete(cached.keys.prefix, prefix_end(cached.keys.prefix))
        writes.delete(cached.keys.summary)
        return RunMutation(change)
    snapshot_version = _write_record(change, writes) if change.record else 0
    _write_index(cached.index_keys, change.index_entries, writes)
    has_obsolete_blobs = cached.has_state_blobs and snapshot_version > 0
    has_blobs = cached.has_state_blobs and not has_obsolete_blobs
    if writes.blobs:
        has_blobs |= any(f"/{STATE.decode()}" in name for name in writes.blobs)
    summary_changes = 0
    if cached.summary_changes and (cached.summary_wanted or change.outcome is Trigger.STORED_PASSIVATED):
        summary_changes = cached.summary_changes
        writes.put(cached.keys.summary, _summary(cached.run))
    if cached.rewrites:
        writes.extend(cached.rewrites)
    return RunMutation(change, snapshot_version, summary_changes, has_blobs, has_obsolete_blobs, bool(cached.rewrites))


def _write_record(change: RunChange, writes: WriteSet) -> int:
    """Writes a snapshot too if one is due. Returns the snapshot's version, or 0."""
    cached = change.cached
    run, keys = cached.run, cached.keys
    has_events = change.first_event_id < change.next_event_id
    if tip := cached.chain.tip(run.version):
        writes.put(keys.tip, tip)
    if has_events:
        writes.put_record(keys, events_name(run.next_event_id - 1), change.record)
    passivates = change.outcome is Trigger.STORED_PASSIVATED and run.close is None
    # A snapshot's cost grows with the state, so the larger the state, the rarer the snapshots.
    interval = writes.tuning.records_per_snapshot + len(run.activities) + len(run.timers)
    # With no snapshot at its close, each load of a large run would read its whole history. A full store has no room.
    closes = run.close is not None and not run.held_back
    is_large = cached.bytes_since_snapshot >= _BYTES_PER_SNAPSHOT and (closes or not has_events)
    if passivates or is_large or run.version - cached.snapshot_version >= interval:
        name = state_name(run.version)
        snapshot = record_format.encode(records.snapshot(run, change.index_entries if passivates else ()))
        writes.put_record(keys, name, cached.chain.sign(snapshot, is_link=False))
        writes.delete(keys.prefix + STATE, keys.prefix + name)
        writes.delete(keys.prefix + CHUNKS + STATE, keys.prefix + CHUNKS + name)
        return run.version
    if not has_events:
        writes.put_record(keys, state_name(run.version), change.record)
    return 0


def _write_index(stored: tuple[bytes, ...], wanted: dict[bytes, bytes], writes: WriteSet) -> None:
    for key in stored:
        if key not in wanted:
            writes.delete(key)
    for key, value in wanted.items():
        if value or key not in stored:
            writes.put(key, value)


def _summary(run: Run) -> bytes:
    summary = views.summary(run)
    body = summary.SerializeToString()
    if len(body) <= _MAX_SUMMARY_BYTES:
        return body
    # Describe still has the memo. Search attributes are bounded where they are set.
    summary.ClearField("memo")
    return summary.SerializeToString()
