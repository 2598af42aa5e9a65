"""Paces new workflows, so that under overload the host finishes those that it has taken."""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from perdure_protocol.errors import ResourceExhausted
from perdure_protocol.overload import MAX_PUSHBACK_SECONDS, Pushback, overloaded
from perdure_protocol.tuning import Tuning
from perdure_protocol.util.promise import Promise, attempt

Result = TypeVar("Result")

# The host is behind if both hold: a queue has this many tasks waiting, and older runs make this many commits
# in the time of one start. The first alone means a lack of workers, for which a backlog is the right answer.
_BACKLOG_TASKS = 64
_BUSY_COMMITS = 24
_SMOOTHING = 0.1
# While it is behind, it halves the starts in flight this often. They grow back slowly: a burst of new runs would take
# all of the workers' slots again, and each step would then pay for a trip through the queue.
_HALVING_SECONDS = 0.1
_MIN_CONCURRENCY = 2
_RECOVERY_PER_SECOND = 8
# Clients pause while this share of the waiting starts drains, so the host is never left without work.
_PAUSED_SHARE = 0.5
# A refusal is reused for this long, since an overloaded host may refuse more starts than it takes.
_REFUSAL_SECONDS = 0.05


class StartLimiter:
    def __init__(self, tuning: Tuning, owns_shard: Callable[[int], bool]) -> None:
        self._tuning = tuning
        self._owns_shard = owns_shard
        self._loop = asyncio.get_running_loop()
        # Each with the time at which it came.
        self._waiting: OrderedDict[Promise[None], float] = OrderedDict()
        self._last_refusal: ResourceExhausted | None = None
        self._refused_at = 0.0
        self._is_admitting = False
        self._in_flight = 0
        self._commits = 0
        self._commits_per_start = 0.0
        # None unless the host has been behind lately.
        self._halved_at: float | None = None
        self._halved_to = 0

    def observe_backlog(self, tasks: int) -> None:
        if tasks >= _BACKLOG_TASKS and self._commits_per_start >= _BUSY_COMMITS:
            now = self._loop.time()
            if self._halved_at is None or now - self._halved_at >= _HALVING_SECONDS:
                self._halved_to, self._halved_at = max(self._max_in_flight() // 2, _MIN_CONCURRENCY), now

    def observe_commit(self, first_event_id: int, next_event_id: int) -> None:
        """Counts the commits that add events to a run that has started already."""
        if 1 < first_event_id < next_event_id:
            self._commits += 1

    def run(self, start: Callable[[], Awaitable[Result]]) -> Awaitable[Result]:
        """Calls `start` when its turn comes, which is usually at once. Raises ResourceExhausted."""
        if not self._waiting and self._in_flight < self._max_in_flight():
            self._in_flight += 1
            return self._begin(start)
        if len(self._waiting) >= self._tuning.waiting_starts:
            raise self._refusal()
        turn: Promise[None] = Promise(lambda: self._waiting.pop(turn))
        self._waiting[turn] = self._loop.time()
        context = contextvars.copy_context()
        return turn.then(lambda _: context.run(self._begin, start))

    def _refusal(self) -> ResourceExhausted:
        now = self._loop.time()
        if self._last_refusal is None or now - self._refused_at > _REFUSAL_SECONDS:
            longest_wait = now - next(iter(self._waiting.values()))
            shards = "".join("1" if self._owns_shard(shard) else "0" for shard in range(self._tuning.shards))
            pushback = Pushback(min(longest_wait * _PAUSED_SHARE, MAX_PUSHBACK_SECONDS), shards)
            message = f"{len(self._waiting)} starts are already waiting on this host. Try again shortly."
            self._last_refusal, self._refused_at = overloaded(message, pushback), now
        # An exception of its own for each, since raising one adds to its traceback.
        return ResourceExhausted(self._last_refusal.message, *self._last_refusal.details)

    def _begin(self, start: Callable[[], Awaitable[Result]]) -> Promise[Result]:
        return attempt(start).always(partial(self._leave, self._commits))

    def _leave(self, commits_before: int, _: object) -> None:
        self._commits_per_start += (self._commits - commits_before - self._commits_per_start) * _SMOOTHING
        self._in_flight -= 1
        if self._waiting and not self._is_admitting:
            # Later, so that a row of starts that are each refused at once does not recurse.
            self._is_admitting = True
            self._loop.call_soon(self._admit)

    def _admit(self) -> None:
        while self._waiting and self._in_flight < self._max_in_flight():
            turn, _ = self._waiting.popitem(last=False)
            self._in_flight += 1
            turn.resolve(None)
        self._is_admitting = False

    def _max_in_flight(self) -> int:
        if self._halved_at is not None:
            recovered = self._halved_to + int((self._loop.time() - self._halved_at) * _RECOVERY_PER_SECOND)
            if recovered < self._tuning.start_concurrency:
                return recovered
            self._halved_at = None
        return self._tuning.start_concurrency
