"""Paces new workflows, so that under overload the host finishes those that it has taken."""

import asyncio
from collections import OrderedDict

from temporalio.api.enums.v1 import ResourceExhaustedCause
from temporalio.api.errordetails.v1 import ResourceExhaustedFailure

from perdure_protocol import limits
from perdure_protocol.errors import ResourceExhausted

_START_CONCURRENCY_WHEN_BEHIND = 2
# The host is behind if both hold: a queue has this many tasks waiting, and older runs make this many commits
# in the time of one start. The first alone means a lack of workers, for which a backlog is the right answer.
_BACKLOG_TASKS = 64
_BUSY_COMMITS = 24
_BACKLOG_SECONDS = 0.5
_SMOOTHING = 0.1


class StartLimiter:
    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._loop = asyncio.get_running_loop()
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()
        self._in_flight = 0
        self._commits = 0
        self._commits_per_start = 0.0
        self._backlog_until = 0.0

    def observe_backlog(self, tasks: int) -> None:
        if tasks >= _BACKLOG_TASKS:
            self._backlog_until = self._loop.time() + _BACKLOG_SECONDS

    def observe_commit(self, first_event_id: int, next_event_id: int) -> None:
        """Counts the commits that add events to a run that has started already."""
        if 1 < first_event_id < next_event_id:
            self._commits += 1

    async def enter(self) -> int:
        """Waits until the start may go ahead, and returns a ticket for `leave`. Raises ResourceExhausted."""
        if len(self._waiting) >= limits.WAITING_STARTS:
            raise ResourceExhausted(
                f"{limits.WAITING_STARTS} starts are already waiting on this host. Try again shortly.",
                ResourceExhaustedFailure(cause=ResourceExhaustedCause.RESOURCE_EXHAUSTED_CAUSE_SYSTEM_OVERLOADED),
            )
        if not self._waiting and self._in_flight < self._max_in_flight():
            self._in_flight += 1
            return self._commits
        turn = self._loop.create_future()
        self._waiting[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._waiting.pop(turn, None)
            else:
                self._release()
            raise
        return self._commits

    def leave(self, ticket: int) -> None:
        self._commits_per_start += (self._commits - ticket - self._commits_per_start) * _SMOOTHING
        self._release()

    def _release(self) -> None:
        self._in_flight -= 1
        while self._waiting and self._in_flight < self._max_in_flight():
            turn, _ = self._waiting.popitem(last=False)
            if not turn.done():
                self._in_flight += 1
                turn.set_result(None)

    def _max_in_flight(self) -> int:
        behind = self._commits_per_start >= _BUSY_COMMITS and self._loop.time() < self._backlog_until
        return _START_CONCURRENCY_WHEN_BEHIND if behind else self._concurrency
