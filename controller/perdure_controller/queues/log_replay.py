"""Writes logged records to their runs' keys when no cache holds them: after a host's death, a drop or a handover.

Until then such a workflow cannot be loaded, so nothing else writes its keys, and replaying it twice does no harm.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

from perdure_cluster.keys import decode_segment
from perdure_cluster.ownership.fence import epoch_key
from perdure_cluster.ownership.shards import FENCED_BYTES, ShardOwnership
from perdure_cluster.store.interface import Delete, GuardFailed, Range, Store, StoreFull, Write, prefix_end
from perdure_cluster.store.reader import BatchedReader
from perdure_controller.queues.recovery import ShardRecovery
from perdure_controller.shard.commit_log import CHECKPOINT_OPERATIONS, WorkflowName
from perdure_controller.shard.runs import Runs
from perdure_controller.storage.index_scan import first_of_each
from perdure_controller.storage.layout import WorkflowKeys, parse_run_name
from perdure_controller.storage.log_tail import LOGS, LogTail, log_prefix

TICK_SECONDS = 0.1
_FULL_STORE_SECONDS = 1


class LogReplayer:
    def __init__(
        self, runs: Runs, ownership: ShardOwnership, store: Store, reader: BatchedReader, recovery: ShardRecovery
    ) -> None:
        self._runs = runs
        self._log = runs.log
        self._ownership = ownership
        self._store = store
        self._reader = reader
        self._recovery = recovery

    async def tick(self) -> None:
        if not (self._log.inherited or any(workflow.dropped for workflow in self._log)):
            return
        is_full = False
        async with self._ownership.lock:
            for host_id in list(self._log.inherited):
                await self._replay_dead_host(host_id)
            try:
                await self.replay_dropped()
            except StoreFull:
                is_full = True
        # Each attempt reads a whole log under the lock, which the purges that make room need too.
        if is_full or self._log.inherited:
            await asyncio.sleep(_FULL_STORE_SECONDS)

    async def replay_dead_hosts(self) -> None:
        """Replays each dead host's whole log, whoever gets its shards, so that the log can be deleted at once."""
        self._log.begin()
        async for first in first_of_each(self._reader, LOGS, 1):
            host_id = decode_segment(first.key.removeprefix(LOGS).partition(b"/")[0])
            (epoch,) = await self._store.read([Range(epoch_key(host_id))])
            # A host without its epoch key can never write again.
            if not epoch.items:
                await self._replay_dead_host(host_id)

    async def replay_dropped(self) -> None:
        """Reads the log from the store, which alone knows what became of a commit that failed. Needs the lock."""
        self._log.begin()
        dropped = {each.logged.keys.path: each for each in self._log if each.dropped and each.logged}
        if not dropped:
            return
        tail = await LogTail.read(self._reader, self._log.host_id)
        for path, workflow in dropped.items():
            if path not in tail.records:
                self._log.forget(workflow)
                self._reload((workflow.namespace, workflow.id))
        for paths, writes in self._batches(tail, [path for path in dropped if path in tail.records]):
            self._log.begin()
            await self._log.commit(writes, [dropped[path] for path in paths])
            for path in paths:
                self._reload(_workflow_of(path))

    async def _replay_dead_host(self, host_id: str) -> None:
        tail, prefix = await LogTail.read(self._reader, host_id), log_prefix(host_id)
        try:
            # The guard fails once another host has finished, and may have changed these runs.
            with contextlib.suppress(GuardFailed):
                if tail.guards:
                    for _, writes in self._batches(tail, tail.records):
                        await self._store.commit(writes, tail.guards)
                    await self._store.commit([Delete(prefix, prefix_end(prefix))], tail.guards)
        except StoreFull:
            # The other workflows are served meanwhile, since purging them is what makes room.
            self._log.inherited.setdefault(host_id, set()).update(map(_workflow_of, tail.records))
        else:
            for name in sorted(self._log.inherited.pop(host_id, ())):
                self._reload(name)

    def _batches(self, tail: LogTail, run_paths: Iterable[bytes]) -> Iterator[tuple[list[bytes], list[Write]]]:
        """Yields at least one batch. A run's writes are never split, so that its keys always make up a run."""
        paths: list[bytes] = []
        batch: list[Write] = []
        size = 0
        for path in run_paths:
            writes = tail.writes(path, self._runs.tuning)
            run_bytes = writes.size + len(path)
            if len(batch) + len(writes.published) > CHECKPOINT_OPERATIONS or size + run_bytes > FENCED_BYTES:
                yield paths, batch
                paths, batch, size = [], [], 0
            paths.append(path)
            batch += writes.published
            size += run_bytes
        yield paths, batch

    def _reload(self, name: WorkflowName) -> None:
        shard = self._runs.tuning.shard_of(*name)
        self._runs.cache.known_ids.add(WorkflowKeys(shard, *name).current_execution)
        self._recovery.recover([shard])


def _workflow_of(run_path: bytes) -> WorkflowName:
    return parse_run_name(b"/" + run_path)[:2]
