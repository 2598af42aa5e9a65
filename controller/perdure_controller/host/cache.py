"""The workflows and runs in memory: finding them, loading them, and letting them go."""

import asyncio
import functools
import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from perdure_cluster.store import Range
from perdure_cluster.tenure import ShardTenure
from perdure_controller.host import deduplication, sealing
from perdure_controller.host.known_ids import KnownIds
from perdure_controller.host.residents import Recent, Resident, Workflow
from perdure_controller.machine import receipts
from perdure_controller.machine.state import Run
from perdure_controller.storage.layout import RunKeys, RunName, WorkflowKeys
from perdure_controller.storage.loading import RunReader
from perdure_protocol.background import Background
from perdure_protocol.clock import Clock
from perdure_protocol.errors import Moved, Unavailable, from_status
from perdure_protocol.logs import about
from perdure_protocol.names import shard_of
from perdure_protocol.proto.records_pb2 import Head

log = logging.getLogger(__name__)


class Cache:
    """Its coroutines do not suspend after their last check, so what they return is current when the caller has it."""

    def __init__(self, tenure: ShardTenure, store: RunReader, clock: Clock, background: Background) -> None:
        # Least recently used first.
        self.residents: OrderedDict[Resident, None] = OrderedDict()
        self.on_loaded: list[Callable[[Resident], None]] = []
        self.known_ids = KnownIds(store.reader)
        self._tenure = tenure
        self._store = store
        self._clock = clock
        self._background = background
        self._loop = asyncio.get_running_loop()
        self._workflows: dict[tuple[str, str], Workflow] = {}

    def holds(self, shard: int) -> bool:
        return self._tenure.owns(shard)

    def peek(self, name: RunName) -> Resident | None:
        workflow = self._workflows.get(name[:2])
        return workflow.runs.get(name.run_id) if workflow else None

    def at_hand(self, namespace: str, workflow_id: str, run_id: str) -> Resident | None:
        """The run with this id, if it is in memory and in good order."""
        workflow = self._workflows.get((namespace, workflow_id))
        resident = workflow.runs.get(run_id) if workflow else None
        if resident is None or resident.purged or resident.fault:
            return None
        self.touch(resident)
        return resident

    async def find(self, namespace: str, workflow_id: str, run_id: str = "") -> tuple[Workflow, Resident | None]:
        """That run, or with no run id the current one. The workflow must next be confirmed, which releases it."""
        missing = None
        while True:
            workflow = self._open(namespace, workflow_id)
            if workflow.head is None:
                await self._read_head(workflow)
                continue
            id = run_id or workflow.head.run_id
            resident = workflow.runs.get(id)
            if resident is not None and not resident.purged:
                self.touch(resident)
                return workflow, resident
            if resident is not None or not id or missing == (workflow, id):
                return workflow, None
            if not await self._load(workflow, id):
                missing = (workflow, id)

    def add(self, workflow: Workflow, run: Run) -> Resident:
        keys = RunKeys(workflow.keys, run.run_id)
        run.receipts = workflow.receipts.by_digest
        resident = workflow.runs[run.run_id] = Resident(workflow, run, keys, self._store.chain(keys))
        self.residents[resident] = None
        self.touch(resident)
        return resident

    def touch(self, resident: Resident) -> None:
        resident.used_at = self._loop.time()
        self.residents.move_to_end(resident)

    def evict(self, resident: Resident) -> None:
        del resident.workflow.runs[resident.run.run_id]
        del self.residents[resident]
        self.tidy(resident.workflow)

    def tidy(self, workflow: Workflow) -> None:
        """Forgets a workflow that nothing uses."""
        if not (workflow.runs or workflow.users or workflow.waiters or workflow.confirming or workflow.committing):
            self.drop(workflow, _FORGOTTEN)

    def drop(self, workflow: Workflow, error: Unavailable) -> None:
        """Discards all that memory holds of a workflow, and fails those who wait on it."""
        workflow.dropped = error
        self.known_ids.add(workflow.keys.head)
        for resident in workflow.runs.values():
            del self.residents[resident]
        workflow.runs.clear()
        callers: list[asyncio.Future[Any]] = [*workflow.confirming, *workflow.waiters]
        for waiting in callers:
            if not waiting.done():
                waiting.set_exception(from_status(error.to_status()))
        workflow.confirming.clear()
        # While a commit of its is in flight it stays, as a bar to loading what that commit may yet change.
        key = (workflow.namespace, workflow.id)
        if not workflow.committing and self._workflows.get(key) is workflow:
            del self._workflows[key]

    def in_shards(self, shards: frozenset[int]) -> list[Workflow]:
        return [workflow for workflow in self._workflows.values() if workflow.shard in shards]

    def _open(self, namespace: str, workflow_id: str) -> Workflow:
        workflow = self._workflows.get((namespace, workflow_id))
        if workflow is None:
            shard = shard_of(namespace, workflow_id)
            if not self.holds(shard):
                raise Moved(f"This host does not hold shard {shard}.")
            workflow = Workflow(namespace, workflow_id, shard, WorkflowKeys(shard, namespace, workflow_id))
            self._workflows[namespace, workflow_id] = workflow
            if self.known_ids.is_new(shard, workflow.keys.head):
                workflow.head = Head()
        elif workflow.dropped:
            raise Moved("The workflow is being reloaded.")
        return workflow

    async def _read_head(self, workflow: Workflow) -> None:
        workflow.users += 1
        try:
            (page,) = await self._store.reader.read(Range(workflow.keys.head))
            head = Head.FromString(page.items[0].value) if page.items else Head()
            since = self._clock.now() - receipts.WINDOW
            recent = [each async for each in deduplication.read_receipts(self._store.reader, workflow, head, since)]
        except BaseException:
            workflow.users -= 1
            self.tidy(workflow)
            raise
        workflow.users -= 1
        if not page.items and not workflow.dropped:
            self.known_ids.learn(workflow.shard)
        if workflow.head is None:
            workflow.head = head
            for time, each in recent:
                workflow.receipts.remember(each, time)

    async def _load(self, workflow: Workflow, run_id: str) -> bool:
        if run_id not in workflow.loads:
            workflow.users += 1
            load = workflow.loads[run_id] = self._background.spawn(self._install(workflow, run_id))
            load.add_done_callback(functools.partial(self._load_ended, workflow, run_id))
        workflow.users += 1
        try:
            outcome = await asyncio.shield(workflow.loads[run_id])
        except BaseException:
            workflow.users -= 1
            self.tidy(workflow)
            raise
        workflow.users -= 1
        if isinstance(outcome, Unavailable):
            self.tidy(workflow)
            raise Unavailable(outcome.message)
        return outcome

    def _load_ended(self, workflow: Workflow, run_id: str, _: object) -> None:
        del workflow.loads[run_id]
        workflow.users -= 1
        self.tidy(workflow)

    async def _install(self, workflow: Workflow, run_id: str) -> bool | Unavailable:
        name = RunName(workflow.namespace, workflow.id, run_id)
        try:
            loaded = await self._store.load(RunKeys(workflow.keys, run_id), name)
        except Unavailable as error:
            return error
        if loaded is None or workflow.dropped:
            return False
        run = loaded.run
        resident = self.add(workflow, run)
        resident.durable_event_id = run.next_event_id
        resident.snapshot_version = loaded.snapshot.version
        for record, body in loaded.records:
            if record.events and record is not loaded.snapshot:
                resident.recent.append(Recent(record.events[0].event_id, body))
                resident.recent_bytes += len(body)
        resident.chain, resident.archived, resident.fault = loaded.chain, loaded.archived, loaded.fault
        resident.has_state_blobs = loaded.has_state_blobs
        resident.resting = not loaded.active
        resident.summary_stale = loaded.active
        if run.close is None:
            workflow.place_keys = sealing.place_keys(run)
        if loaded.active:
            resident.indexed = (resident.keys.active,)
        elif run.close is not None:
            resident.indexed = (sealing.closed_key(run, resident.keys),)
        else:
            resident.indexed = tuple(loaded.snapshot.snapshot.index_keys)
        if loaded.fault:
            log.warning("%s", loaded.fault, extra=about(workflow.id, run_id))
        elif not loaded.archived:
            for callback in self.on_loaded:
                callback(resident)
        return True


_FORGOTTEN = Moved("The workflow has left memory.")
