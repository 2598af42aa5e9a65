"""Paces new workflows, so that under overload the host finishes those that it has taken."""

import asyncio
from collections import OrderedDict

from temporalio.api.enums.v1 import ResourceExhaustedCause
from temporalio.api.errordetails.v1 import ResourceExhaustedFailure

from perdure_controller.shard.cached_run import CachedRun
from perdure_controller.shard.runs import Runs
from perdure_protocol import limits
from perdure_protocol.errors import ResourceExhausted

_START_CONCURRENCY = 64
_START_CONCURRENCY_WHEN_BEHIND = 2
# The host is behind if both hold: a queue has this many tasks waiting, and this many steps of other runs are committed
# in the time of one start. The first alone is a lack of workers, for which a backlog is the right answer.
_BACKLOG_TASKS = 64
_BUSY_STEPS = 24
_BACKLOG_SECONDS = 0.5
_SMOOTHING = 0.1

_OVERLOADED = ResourceExhausted(
    f"{limits.WAITING_STARTS} starts are already waiting on this host. Try again shortly.",
    ResourceExhaustedFailure(cause=ResourceExhaustedCause.RESOURCE_EXHAUSTED_CAUSE_SYSTEM_OVERLOADED),
)


class StartLimiter:
    def __init__(self, runs: Runs) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()
        self._in_flight = 0
        self._steps = 0
        self._steps_per_start = 0.0
        self._backlog_until = 0.0
        runs.on_committed.append(self._count_step)

    def observe_backlog(self, tasks: int) -> None:
        if tasks >= _BACKLOG_TASKS:
            self._backlog_until = self._loop.time() + _BACKLOG_SECONDS

    async def enter(self) -> int:
        """Waits for a turn, and returns what `leave` needs. Raises ResourceExhausted."""
        if len(self._waiting) >= limits.WAITING_STARTS:
            raise ResourceExhausted(_OVERLOADED.message, *_OVERLOADED.details)
        if not self._waiting and self._in_flight < self._max_in_flight():
            self._in_flight += 1
            return self._steps
        self._waiting[turn := self._loop.create_future()] = None
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._waiting.pop(turn, None)
            else:
                self._pass_turn()
            raise
        return self._steps

    def leave(self, ticket: int) -> None:
        self._steps_per_start += (self._steps - ticket - self._steps_per_start) * _SMOOTHING
        self._pass_turn()

    def _pass_turn(self) -> None:
        self._in_flight -= 1
        while self._waiting and self._in_flight < self._max_in_flight():
            turn, _ = self._waiting.popitem(last=False)
            if not turn.done():
                self._in_flight += 1
                turn.set_result(None)

    def _max_in_flight(self) -> int:
        behind = self._steps_per_start >= _BUSY_STEPS and self._loop.time() < self._backlog_until
        return _START_CONCURRENCY_WHEN_BEHIND if behind else _START_CONCURRENCY

    def _count_step(self, cached: CachedRun, next_event_id: int) -> None:
        self._steps += 1 < cached.durable_event_id < next_event_id
