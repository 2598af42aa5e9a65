"""The one way to change a run: apply a transition in memory, and answer once its commit is durable."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from temporalio.api.errordetails.v1 import NotFoundFailure

from perdure_cluster.policies import Policies
from perdure_cluster.store import Write
from perdure_cluster.tenure import ShardTenure
from perdure_controller.host import deduplication, sealing
from perdure_controller.host.cache import Cache
from perdure_controller.host.committer import Committer, Sealed
from perdure_controller.host.placement import Placement
from perdure_controller.host.residents import Condition, Resident, Workflow
from perdure_controller.machine import deadlines, receipts
from perdure_controller.machine.applying import digest
from perdure_controller.machine.signals import Busy
from perdure_controller.machine.state import Effects, Run
from perdure_controller.storage.loading import RunReader
from perdure_controller.storage.signing import Damaged
from perdure_protocol.background import Background
from perdure_protocol.clock import Clock
from perdure_protocol.endpoint import patience
from perdure_protocol.errors import CallError, NotFound, ResourceExhausted, Unavailable
from perdure_protocol.proto.records_pb2 import Head
from perdure_protocol.request_ids import parse_keyed_id

Result = TypeVar("Result")
Observer = Callable[[Resident], None]

_BUSY_SECONDS = 15
# Keeps one workflow's share of a transaction within its limits.
_MOST_RUNS_PER_COMMIT = 4


class Runs:
    def __init__(
        self,
        tenure: ShardTenure,
        store: RunReader,
        policies: Policies,
        placement: Placement,
        clock: Clock,
        background: Background,
    ) -> None:
        self.cache = Cache(tenure, store, clock, background)
        self.clock = clock
        self.before_transition: list[Observer] = []
        # Called after each transition, before it is durable: for hints only.
        self.on_transition: list[Observer] = []
        self.on_published: list[Observer] = []
        # Called with the id after the last event that has just become durable, before the resident knows of it.
        self.on_committed: list[Callable[[Resident, int], None]] = []
        # Called with the shard of a workflow whose state was discarded.
        self.on_dropped: list[Callable[[int], None]] = []
        self.committer = Committer(
            tenure,
            store.archive,
            background,
            lambda workflow, writes: sealing.seal(workflow, writes, placement, clock.now()),
            self._published,
            self._drop,
        )
        self._store = store
        self._policies = policies
        self._loop = asyncio.get_running_loop()

    async def find(
        self, namespace: str, workflow_id: str, run_id: str = "", first_run_id: str = "", *, damaged_too: bool = False
    ) -> Resident:
        """That run, or with no run id the current one, if it is of the chain that began with `first_run_id`."""
        resident = self.cache.at_hand(namespace, workflow_id, run_id)
        if resident and not first_run_id and len(resident.workflow.changed) < _MOST_RUNS_PER_COMMIT:
            return resident
        workflow, resident = await self.open(namespace, workflow_id, run_id, damaged_too=damaged_too)
        if resident is None or first_run_id not in ("", resident.run.options.first_execution_run_id):
            leaving = resident is None and run_id in workflow.runs
            # A host that has lost the shard without knowing it must not say "not found".
            await self.confirm(workflow)
            if leaving and self._store.archive:
                return await self.find(namespace, workflow_id, run_id, first_run_id, damaged_too=damaged_too)
            if (
                resident is None
                and not run_id
                and (latest := await self._store.latest_archived(namespace, workflow_id))
            ):
                return await self.find(namespace, workflow_id, latest, first_run_id, damaged_too=damaged_too)
            message = "workflow execution not found" if resident else f"workflow not found for ID: {workflow_id}"
            raise NotFound(message, NotFoundFailure())
        return resident

    async def open(
        self, namespace: str, workflow_id: str, run_id: str = "", *, damaged_too: bool = False
    ) -> tuple[Workflow, Resident | None]:
        while True:
            workflow, resident = await self.cache.find(namespace, workflow_id, run_id)
            if resident and resident.fault and not damaged_too:
                await self.confirm(workflow)
                raise Damaged(resident.fault.reason)
            if len(workflow.changed) < _MOST_RUNS_PER_COMMIT:
                return workflow, resident
            await self.confirm(workflow)

    async def update(
        self, namespace: str, workflow_id: str, run_id: str, transition: Callable[[Run], Result], first_run_id: str = ""
    ) -> Result:
        while True:
            resident = await self.find(namespace, workflow_id, run_id, first_run_id)
            try:
                return await self.commit(resident, transition)
            except Busy:
                await self.outwait_task(resident)

    async def commit(self, resident: Resident, transition: Callable[[Run], Result]) -> Result:
        async with Confirmed(self, resident.workflow):
            return self.apply(resident, transition)

    def apply(self, resident: Resident, transition: Callable[[Run], Result]) -> Result:
        resident.run.advance_to(self.clock.now())
        resident.run.limits = self._policies.rules(resident.run.namespace).limits
        for observer in self.before_transition:
            observer(resident)
        try:
            return transition(resident.run)
        except (CallError, Busy):
            raise
        except Exception:
            # It may have stopped halfway, so memory is no longer to be trusted.
            self._drop(resident.workflow, Unavailable("Another request on this workflow failed."))
            raise
        finally:
            if resident.workflow.dropped is None:
                self._absorb(resident)

    def adopt(self, workflow: Workflow, run: Run, request_id: str = "") -> Resident:
        """Makes a new run the workflow's current one."""
        if workflow.head and (replaced := workflow.runs.get(workflow.head.run_id)):
            deduplication.remember_requests(workflow, replaced.run, run.now)
        # A new message, since one that is changed for ever never frees its memory.
        workflow.head = Head.FromString(workflow.head.SerializeToString() if workflow.head else b"")
        workflow.head.run_id = run.run_id
        workflow.head_changed = True
        deduplication.remember_start(workflow, request_id, run.run_id, run.now)
        resident = self.cache.add(workflow, run)
        self._absorb(resident)
        return resident

    async def recall(self, namespace: str, workflow_id: str, request_id: str) -> None:
        """Reads the receipts of a request that was first sent too long ago for them to be in memory."""
        keyed, now = parse_keyed_id(request_id), self.clock.now()
        margin = receipts.WINDOW // 2
        if keyed is None or not 0 < keyed.first_sent_at < now - margin:
            return
        wanted = {digest(request_id), digest(keyed.key), receipts.of_start(keyed.key)}
        wanted.add(receipts.of_refused_child(keyed.key))
        workflow, _ = await self.open(namespace, workflow_id)
        async with Confirmed(self, workflow):
            head, since = workflow.head or Head(), keyed.first_sent_at - margin
            async for _, found in deduplication.read_receipts(self._store.reader, workflow, head, since):
                if not wanted.isdisjoint(receipts.digests_in(found)):
                    workflow.receipts.remember(found, now)

    def write(self, resident: Resident) -> None:
        if resident.purged or not (resident.archived or resident.fault):
            resident.workflow.changed[resident] = None
            self.committer.include(resident.workflow)

    async def rewrite(self, resident: Resident, writes: list[Write]) -> None:
        """Changes how a closed run is stored, and not what it holds."""
        if resident.rewrites:
            raise Unavailable("The run is being packed already.")
        resident.rewrites = writes
        self.write(resident)
        await self.confirm(resident.workflow)

    async def erase(self, resident: Resident) -> None:
        """Deletes a run's keys."""
        if not resident.is_current_copy:
            raise Unavailable("The run was reloaded while it was being removed.")
        resident.purged = True
        self.write(resident)
        await self.confirm(resident.workflow)

    def confirm(self, workflow: Workflow) -> asyncio.Future[None]:
        """Done once all that the workflow holds now is durable, and this host was still its owner."""
        confirmed: asyncio.Future[None] = self._loop.create_future()
        if workflow.dropped:
            confirmed.set_exception(Unavailable(workflow.dropped.message))
        else:
            workflow.confirming.append(confirmed)
            self.committer.include(workflow)
        return confirmed

    async def settle(self, workflow: Workflow) -> None:
        """For a caller who has been confirmed once already: waits only if something is not durable."""
        if workflow.changed or workflow.committing or workflow.dropped:
            await self.confirm(workflow)

    async def wait(self, workflow: Workflow, run_id: str, condition: Condition, seconds: float) -> bool:
        """Waits for a commit after which the condition holds, and says whether one came. The run may leave memory."""
        if workflow.dropped:
            return True
        met: asyncio.Future[bool] = self._loop.create_future()
        workflow.waiters[met] = (run_id, condition)
        timer = self._loop.call_later(seconds, _resolve, met, False)
        try:
            return await met
        finally:
            timer.cancel()
            del workflow.waiters[met]
            self.cache.tidy(workflow)

    async def outwait_task(self, resident: Resident) -> None:
        task = resident.run.task
        over = await self.wait(
            resident.workflow, resident.run.run_id, lambda now: now.run.task is not task, patience(_BUSY_SECONDS)
        )
        if not over:
            raise ResourceExhausted("The workflow is busy closing, or has too many events waiting. Try again.")

    def _absorb(self, resident: Resident) -> None:
        run = resident.run
        effects = run.effects
        if effects.changed:
            progress = run.progress
            progress.transitions += 1
            progress.time = run.now
            if resident.resting:
                # Its backlog entries are about to go, perhaps between Matching's two looks for them.
                resident.resting = False
                effects.workflow_task = True
                effects.activities.update(run.activities)
            if (run.request_digests or run.updates) and receipts.has_full_batch(run):
                deduplication.remember_requests(resident.workflow, run, run.now)
                receipts.mark_exported(run)
            resident.summary_stale |= effects.summary
            if effects.activities:
                deadlines.arm(run, effects.activities.values())
            self.write(resident)
        if not resident.fault:
            for observer in self.on_transition:
                observer(resident)
        run.effects = Effects()
        if effects.successor is not None:
            # Its summary goes in the commit that closes this run, so that lists never show the workflow as ended.
            self.adopt(resident.workflow, effects.successor).summary_wanted = True

    def _published(self, sealed: Sealed) -> None:
        workflow = sealed.workflow
        if workflow.dropped:
            self._drop(workflow, workflow.dropped)
            return
        for resident, next_event_id in sealed.runs:
            for count in self.on_committed:
                count(resident, next_event_id)
            resident.durable_event_id = next_event_id
        for met, (run_id, condition) in workflow.waiters.items():
            if (watched := workflow.runs.get(run_id)) and (watched.purged or condition(watched)):
                _resolve(met, True)
        for resident, _ in sealed.runs:
            for observer in self.on_published:
                observer(resident)
        self.cache.tidy(workflow)

    def _drop(self, workflow: Workflow, error: Unavailable) -> None:
        self.cache.drop(workflow, error)
        for callback in self.on_dropped:
            callback(workflow.shard)


class Confirmed:
    """A block that ends once the workflow is durable. A refusal waits too: it may rest on a state that is not, yet."""

    __slots__ = ("_runs", "_workflow")

    def __init__(self, runs: Runs, workflow: Workflow) -> None:
        self._runs = runs
        self._workflow = workflow

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, CallError):
            await self._runs.confirm(self._workflow)


def _resolve(met: asyncio.Future[bool], value: bool) -> None:
    if not met.done():
        met.set_result(value)
