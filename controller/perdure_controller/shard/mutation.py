"""Turns what a workflow's transitions have changed into writes: records, indexes and summaries."""

from collections import Counter, defaultdict

from perdure_cluster.store.interface import Put, prefix_end
from perdure_controller.machine import deadlines, permits, records, transfer, views
from perdure_controller.machine.state import Run
from perdure_controller.machine.transfer import QueueKey
from perdure_controller.shard import deduplication
from perdure_controller.shard.cached_run import CachedRun, RecentRecord, WorkflowEntry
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
from perdure_protocol.proto.records_pb2 import BacklogEntry, CurrentExecution
from perdure_protocol.proto.roles_pb2 import Task

_RECORDS_PER_SNAPSHOT = 500
_BYTES_PER_SNAPSHOT = 8 * MIB
_MAX_SUMMARY_BYTES = 64 << 10
# A run stays in memory if its index entries would crowd a transaction.
_MAX_BACKLOG_ENTRIES = 16
_MAX_BACKLOG_BYTES = MIB // 4


def build_writes(workflow: WorkflowEntry, writes: WriteSet, version_router: VersionRouter, now: int) -> WriteSet:
    if workflow.receipts.unsaved:
        deduplication.write_receipts(workflow, writes, now)
    current = workflow.runs.get(workflow.current_execution.run_id) if workflow.current_execution else None
    if current in workflow.changed and (workflow.permit_keys or current.run.progress.permits):
        _write_permits(workflow, () if current.purged else permit_keys(current.run), writes)
    for cached in workflow.changed:
        if cached.purged:
            _purge(cached, writes, now)
            continue
        index = _index(cached, version_router)
        _write_records(cached, writes, index)
        _reindex(cached, writes, index)
        if cached.summary_stale and (cached.summary_wanted or cached.passivated):
            _write_summary(cached, writes)
        while cached.rewrites:
            write = cached.rewrites.pop()
            if isinstance(write, Put):
                writes.put(write.key, write.value)
            else:
                writes.delete(*write)
    if workflow.current_execution_changed and workflow.current_execution is not None:
        workflow.current_execution_changed = False
        if workflow.current_execution.run_id:
            writes.put(workflow.keys.current_execution, workflow.current_execution.SerializeToString())
        else:
            writes.delete(workflow.keys.current_execution)
    return writes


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


def _write_permits(workflow: WorkflowEntry, wanted: tuple[bytes, ...], writes: WriteSet) -> None:
    for key in (*workflow.permit_keys, *wanted):
        if key not in wanted or key not in workflow.permit_keys:
            permit = key.removeprefix(WAITING).removeprefix(HELD)
            workflow.changed_limit_keys.append(limit_key_of(permit))
            if key in wanted:
                writes.put(key, b"")
                continue
            writes.delete(key)
            if key.startswith(WAITING):
                # It may have been granted without the run's knowing.
                writes.delete(GRANTED + permit)
    workflow.permit_keys = wanted


def _index(cached: CachedRun, version_router: VersionRouter) -> dict[bytes, bytes]:
    keys, run = cached.keys, cached.run
    if run.close is not None:
        cached.passivated = not run.outbox and not run.progress.HasField("purge")
        return {closed_key(run, keys) if cached.passivated else keys.active: b""}
    # A held run has no entries that would wake it.
    if run.held_back:
        cached.passivated = False
    if cached.passivated:
        backlog = _backlog(run, keys, version_router)
        if len(backlog) <= _MAX_BACKLOG_ENTRIES and sum(map(len, backlog.values())) <= _MAX_BACKLOG_BYTES:
            due = deadlines.earliest(run)
            return backlog | ({keys.due(due): b""} if due else {})
        cached.passivated, cached.cannot_passivate_at = False, run.progress.transitions
    return {keys.active: b""}


def _backlog(run: Run, keys: RunKeys, version_router: VersionRouter) -> dict[bytes, bytes]:
    by_queue: dict[QueueKey, list[Task]] = defaultdict(list)
    for queue, task in version_router.waiting(run):
        # A sticky task has a deadline, which moves it to the ordinary queue.
        if not queue.sticky:
            by_queue[queue].append(task)
    running = Counter(transfer.running(run))
    return {running_prefix(queue) + keys.path: b"%d" % count for queue, count in running.items()} | {
        keys.backlog(queue, min(tasks, key=lambda task: (priority_key(task.priority), task.scheduled_at))): (
            BacklogEntry(tasks=tasks).SerializeToString()
        )
        for queue, tasks in by_queue.items()
    }


def _write_records(cached: CachedRun, writes: WriteSet, index: dict[bytes, bytes]) -> None:
    run, keys = cached.run, cached.keys
    passivates = cached.passivated and run.close is None
    if run.record is None and not passivates:
        return
    record, body = records.finish_record(run, cached.chain.sign)
    if tip := cached.chain.tip(run.version):
        writes.put(keys.tip, tip)
    cached.bytes_since_snapshot += len(body)
    if events := record.events:
        cached.recent.append(RecentRecord(run.next_event_id - len(events), body))
        cached.recent_bytes += len(body)
        writes.put_record(keys, events_name(run.next_event_id - 1), body)
    # A snapshot costs as much as the state is large, so the larger the state, the rarer they are.
    overdue = run.version - cached.snapshot_version >= _RECORDS_PER_SNAPSHOT + len(run.activities) + len(run.timers)
    # Without one at its close, every look at a large run would read its whole history. A full store has no room for it.
    closes = run.close is not None and not run.held_back
    if passivates or overdue or (cached.bytes_since_snapshot >= _BYTES_PER_SNAPSHOT and (closes or not events)):
        name = state_name(run.version)
        snapshot = records.snapshot(run, index if passivates else ()).SerializeToString()
        writes.put_record(keys, name, cached.chain.sign(snapshot, is_link=False))
        cached.stale_state_blobs, cached.has_state_blobs = cached.has_state_blobs, False
        writes.delete(keys.prefix + STATE, keys.prefix + name)
        writes.delete(keys.prefix + CHUNKS + STATE, keys.prefix + CHUNKS + name)
        cached.snapshot_version, cached.bytes_since_snapshot = run.version, 0
    elif not events:
        writes.put_record(keys, state_name(run.version), body)
    if writes.blobs:
        cached.has_state_blobs |= any(f"/{STATE.decode()}" in name for name in writes.blobs)


def _reindex(cached: CachedRun, writes: WriteSet, index: dict[bytes, bytes]) -> None:
    for key in cached.indexed:
        if key not in index:
            writes.delete(key)
    for key, value in index.items():
        if value or key not in cached.indexed:
            writes.put(key, value)
    cached.indexed = tuple(index)


def _write_summary(cached: CachedRun, writes: WriteSet) -> None:
    summary = views.summary(cached.run)
    body = summary.SerializeToString()
    if len(body) > _MAX_SUMMARY_BYTES:
        # Describe still has the memo. Search attributes are bounded where they are set.
        summary.ClearField("memo")
        body = summary.SerializeToString()
    writes.put(cached.keys.summary, body)
    cached.summary_stale = cached.summary_wanted = False


def _purge(cached: CachedRun, writes: WriteSet, now: int) -> None:
    workflow, keys = cached.workflow, cached.keys
    cached.erased = True
    writes.delete(keys.prefix, prefix_end(keys.prefix))
    writes.delete(keys.summary)
    _reindex(cached, writes, {})
    if workflow.current_execution is not None:
        deduplication.delete_receipts(workflow, workflow.current_execution, cached.run, writes, now)
        if workflow.current_execution.run_id == cached.run.run_id:
            workflow.current_execution, workflow.current_execution_changed = CurrentExecution(), True
