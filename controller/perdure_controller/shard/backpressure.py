"""Holds back the workflows that take the most of a store that is filling up, so that the others can go on.

A run that is held back starts no task, fires no deadline and takes no signal or update. Running tasks may finish.
The run stays cached and in the active index, so it resumes as soon as there is room, here or on its next host.
"""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from perdure_cluster.store.space import STORED_PER_WRITTEN, SpaceMonitor
from perdure_controller.machine import deadlines
from perdure_controller.machine.state import Run
from perdure_controller.shard.cached_run import CachedRun, Phase
from perdure_controller.shard.fair_shares import FairShares
from perdure_controller.shard.runs import Runs
from perdure_controller.storage.usage import Account, UsageTracker, stored_bytes
from perdure_protocol.proto.roles_pb2 import ReportChildClosedRequest
from perdure_protocol.storage_limit import budget_limit, storage_limit
from perdure_protocol.util.promise import attempt

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
# A burst of requests of this size could fill the store before the first of them is committed and counted.
_LARGE_REQUEST_BYTES = 16 << 10
_MAX_SHARED_ACCOUNTS = 256

Handler = Callable[[Any], Awaitable[Any]]


@dataclass(slots=True)
class _LargeRequest:
    size: int
    # Set once the request has changed a run.
    account: Account | None = None


_large_request: ContextVar[_LargeRequest | None] = ContextVar("large_request", default=None)


class Backpressure:
    def __init__(self, runs: Runs, space: SpaceMonitor, usage: UsageTracker, shares: FairShares) -> None:
        self._runs = runs
        self._space = space
        self._usage = usage
        self._shares = shares
        # The runs that are held back, and for each whether its watchers have been told.
        self._held: dict[CachedRun, bool] = {}
        self._reported: set[Account] = set()
        # The large requests that have been accepted and not yet answered.
        self._in_flight = Counter[Account]()
        self._in_flight_bytes = 0

    def hold_if_too_large(self, cached: CachedRun) -> None:
        if self._is_filling() and not cached.run.held_back and (reason := self._why_run_is_held(cached)):
            cached.run.held_back = reason
            self._held[cached] = False

    def note_loaded(self, cached: CachedRun) -> None:
        cached.counted_bytes = 0 if cached.moved else stored_bytes(cached.run)

    def count_request(self, cached: CachedRun) -> None:
        request = _large_request.get()
        if request and not request.account and cached.run.effects.changed:
            request.account = Account.of(cached.run)
            self._in_flight[request.account] += request.size
            self._in_flight_bytes += request.size

    def count_commit(self, cached: CachedRun) -> None:
        size = 0 if cached.phase is Phase.DELETED or cached.moved else stored_bytes(cached.run)
        if growth := size - cached.counted_bytes:
            self._usage.add(Account.of(cached.run), growth)
            cached.counted_bytes = size

    def check_start(self, namespace: str, workflow_id: str = "", root_workflow_id: str = "") -> None:
        """Raises if there is no room for a new run. Only a child has a root."""
        used = self._used()
        # A child is part of a run that is open, and open runs must be able to finish.
        if not root_workflow_id:
            if self._space.refuses_starts(used) and not self._shares.is_crowded_out(namespace, used):
                raise storage_limit(self._space.explain(used, "so new workflows are refused"))
            if reason := self._shares.why_refused(namespace, used):
                raise budget_limit(reason)
        if self._is_filling() and (reason := self._why_held(Account.named(namespace, root_workflow_id or workflow_id))):
            raise storage_limit(reason)

    def check_message(self, run: Run, is_repeat: Callable[[Run, str], bool], id: str) -> None:
        """Raises if the run's namespace has no room for a client's signal or update. A repeat needs none."""
        reason = self._shares.why_refused(run.namespace, self._used())
        if reason and run.close is None and not is_repeat(run, id):
            raise budget_limit(reason)

    def metered(self, handler: Handler) -> Handler:
        def handle(request: Message) -> Awaitable[Any]:
            size = request.ByteSize()
            return handler(request) if size < _LARGE_REQUEST_BYTES else self._handle_large(handler, request, size)

        return handle

    async def tick(self) -> None:
        for cached in list(self._held):
            self._review(cached)
        if not self._held:
            self._reported.clear()

    async def share_usage(self) -> None:
        if not self._space.alarmed:
            await self._usage.share(self._space.capacity // _MAX_SHARED_ACCOUNTS)

    def _used(self) -> int:
        return self._space.used() + self._in_flight_bytes

    def _is_filling(self) -> bool:
        """No account exceeds the store's total, so none needs a look-up until the total passes the allowance."""
        return self._space.is_filling(self._used())

    def _is_full(self) -> bool:
        return self._space.room(self._used()) <= 0

    def _why_held(self, account: Account, cached: CachedRun | None = None) -> str:
        used, size = self._used(), self._usage.of(account)
        if cached:
            # An account can be too low after a crash or an upgrade, and omits the records that a snapshot replaces.
            size = max(size, cached.counted_bytes) + cached.bytes_since_snapshot
        allowance = self._space.allowance(used)
        if allowance <= 0:
            consequence = "so every workflow is held back until there is room"
        elif min(size + self._in_flight[account], used) > allowance:
            consequence = (
                f"and the runs of {account.workflow_id} and its children take so much of it "
                "that they are held back until there is room"
            )
        elif self._shares.is_crowding(account.namespace, used):
            consequence = f"and namespace {account.namespace} is past its budget, so its runs are held back"
        else:
            return ""
        self._space.reclaim()
        return self._space.explain(used, consequence)

    def _why_run_is_held(self, cached: CachedRun) -> str:
        run = cached.run
        if not self._is_filling() or run.close is not None or cached.corruption:
            return ""
        return self._why_held(Account.of(run), cached)

    def _review(self, cached: CachedRun) -> None:
        announced = self._held[cached]
        if not cached.is_still_cached:
            del self._held[cached]
        elif not self._why_run_is_held(cached):
            self._release(cached, announce=announced)
        elif cached.passivated and self._is_idle(cached.run):
            # The run can be evicted with no write, and its next transition holds it back again.
            self._release(cached, announce=False)
        elif not (announced or self._space.alarmed or (cached.passivated and self._is_full())):
            self._announce(cached)

    def _is_idle(self, run: Run) -> bool:
        is_due = 0 < deadlines.earliest(run, even_if_held_back=True) <= self._runs.clock.now()
        return run.task is None and not run.activities and not is_due

    def _announce(self, cached: CachedRun) -> None:
        """Commits an empty change, which wakes the run's watchers and takes its tasks out of the backlog index."""
        self._held[cached] = True
        self._runs.apply(cached, Run.change)
        if (account := Account.of(cached.run)) not in self._reported and not self._is_full():
            self._reported.add(account)
            log.warning("%s", cached.run.held_back)

    def _release(self, cached: CachedRun, *, announce: bool) -> None:
        def release(run: Run) -> None:
            run.held_back = ""
            run.offer_tasks_again()
            if announce and run.close is None:
                run.change()

        del self._held[cached]
        self._runs.apply(cached, release)

    async def _handle_large(self, handler: Handler, message: Message, size: int) -> Any:
        used = self._used()
        # A closed child cannot be purged until its parent has been told that it closed.
        if size > self._space.room(used) and not isinstance(message, ReportChildClosedRequest):
            self._space.reclaim()
            raise storage_limit(self._space.explain(used, f"and has no room for a request of {size} bytes"))
        request = _LargeRequest(int(size * STORED_PER_WRITTEN))
        token = _large_request.set(request)
        try:
            return await attempt(handler, message)
        finally:
            _large_request.reset(token)
            if request.account:
                self._in_flight_bytes -= request.size
                self._in_flight -= Counter({request.account: request.size})
