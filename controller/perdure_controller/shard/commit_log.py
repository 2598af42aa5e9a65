"""This host's commit log: one entry holds the records of all the runs in a transaction.

A run's records stay in the log, and in memory, until a checkpoint writes them to the run's own keys. The checkpoint's
transaction strikes the run from the log, so the log alone says which records a takeover must replay.
"""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from perdure_cluster.ownership.shards import FENCED_OPERATIONS, ShardOwnership
from perdure_cluster.store.interface import Delete, Put, Write
from perdure_cluster.store.space import SpaceMonitor
from perdure_controller.shard.cached_run import LOG_START, CachedRun, LogPosition, WorkflowEntry
from perdure_controller.storage.log_tail import as_stored, log_prefix
from perdure_protocol.proto.log_pb2 import LogEntry
from perdure_protocol.tuning import Tuning

# What is left of a transaction beside a new entry and the deletion of old ones.
CHECKPOINT_OPERATIONS = FENCED_OPERATIONS - 2

WorkflowName = tuple[str, str]


class CommitLog:
    """Call `begin`, `append` and `commit` in that order, with the ownership's lock held throughout."""

    def __init__(self, ownership: ShardOwnership, space: SpaceMonitor, tuning: Tuning) -> None:
        # The log has the id of the host's lease, and a host that joins again begins another.
        self.host_id = ""
        # Whether the transaction that has begun may add records. If not, every change is a checkpoint.
        self.has_room = False
        # The workflows in dead hosts' logs that a full store has kept from being replayed, by the id of the host.
        self.inherited: dict[str, set[WorkflowName]] = {}
        self._ownership = ownership
        self._space = space
        self._tuning = tuning
        self._now = asyncio.get_running_loop().time
        self._prefix = b""
        # The workflows that may have records in the log, in the order of their first.
        self._workflows: OrderedDict[WorkflowName, WorkflowEntry] = OrderedDict()
        self._entry = LogEntry()
        self._position = LOG_START
        self._next_sequence = self._bytes_written = self._deleted_before = 0

    def __len__(self) -> int:
        return len(self._workflows)

    def __iter__(self) -> Iterator[WorkflowEntry]:
        return iter(self._workflows.values())

    @property
    def tail_bytes(self) -> int:
        oldest = next(iter(self), None)
        return self._bytes_written - oldest.log_position.offset if oldest is not None else 0

    def holds(self, name: WorkflowName) -> bool:
        """If so, the workflow's keys may be out of date, and it must not be loaded from them."""
        if name in self._workflows:
            return True
        return bool(self.inherited) and any(name in names for names in self.inherited.values())

    def overdue(self) -> Iterator[WorkflowEntry]:
        since = self._now() - self._tuning.log_seconds
        return itertools.takewhile(lambda workflow: workflow.log_position.time <= since, self)

    def begin(self) -> None:
        if self.host_id != self._ownership.host_id:
            # The earlier log is now a dead host's, and is replayed as such.
            self.host_id = self._ownership.host_id
            self._prefix = log_prefix(self.host_id)
            self._workflows.clear()
            self._deleted_before = self._next_sequence
        self._entry = LogEntry()
        self._position = LogPosition(self._next_sequence, self._bytes_written, self._now())
        # A store that fills up should hold no log by then, since a checkpoint needs room and a purge must not.
        self.has_room = (
            len(self._workflows) < self._tuning.log_runs
            and self.tail_bytes < self._tuning.log_bytes
            and not self._space.refusing
        )

    def append(self, cached: CachedRun) -> int:
        """Adds the run's last finished record to the entry, and returns roughly how many bytes that took."""
        workflow, path = cached.workflow, cached.keys.path
        finished = cached.unstored[-1]
        version, body = finished.version, finished.body
        record = self._entry.records.add()
        record.run, record.version, record.last_event_id, record.body = path, version, finished.last_event_id, body
        size = len(path) + len(body) + 128
        if tip := cached.chain.tip(version):
            record.tip = tip
        if workflow.current_execution_changed and workflow.current_execution:
            workflow.current_execution_changed, workflow.current_execution_logged = False, True
            record.current_execution = current_execution = workflow.current_execution.SerializeToString()
            size += len(current_execution)
        if workflow.logged is None:
            workflow.logged, workflow.log_position = cached, self._position
            self._workflows[workflow.namespace, workflow.id] = workflow
        return size

    async def commit(self, writes: Sequence[Write], checkpointed: Iterable[WorkflowEntry]) -> None:
        """One fenced transaction: the writes, the new entry, and the deletion of the entries that no run needs."""
        leaving = {workflow: workflow.logged.keys.path for workflow in checkpointed if workflow.logged}
        oldest = next(itertools.filterfalse(leaving.__contains__, self), None)
        needed_from = self._next_sequence if oldest is None else oldest.log_position.sequence
        batch = list(writes)
        if self._deleted_before < needed_from:
            batch.append(Delete(self._key(self._deleted_before), self._key(needed_from)))
        if oldest is not None and (leaving or self._entry.records):
            self._entry.checkpointed.extend(leaving.values())
            entry = self._entry.SerializeToString()
            batch.append(Put(self._key(self._next_sequence), as_stored(entry)))
            self._next_sequence += 1
            self._bytes_written += len(entry)
        await self._ownership.commit(batch)
        self._deleted_before = needed_from
        for workflow in leaving:
            self.forget(workflow)

    def forget(self, workflow: WorkflowEntry) -> None:
        """Only for a workflow of which the stored log holds no record that is still needed."""
        workflow.logged = None
        del self._workflows[workflow.namespace, workflow.id]

    def _key(self, sequence: int) -> bytes:
        return b"%b%016d" % (self._prefix, sequence)
