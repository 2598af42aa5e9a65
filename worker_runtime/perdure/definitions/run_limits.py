"""Keeps a run within the engine's limits, by holding back the next step or item, or continuing as new."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any

from temporalio.api.common.v1 import RetryPolicy

from perdure import context
from perdure.definitions.lineage import Lineage
from perdure.replay.instance import current
from perdure_protocol import limits

# Past these the run continues as new. The rest of the history is for the work that is already under way.
LONG_HISTORY_EVENTS = 30_000
LONG_HISTORY_BYTES = limits.HISTORY_BYTES // 2

_MAX_PROGRESS_BYTES = limits.PAYLOAD_BYTES - 1024
# A Job that is being stopped has two activities.
_MAX_PENDING = limits.PENDING_PER_KIND // 2
# Each lock has a child, beside those that are pending.
_MAX_PINNED = limits.PENDING_PER_KIND // 4
# In the expression meter's units. It bounds both the time that one workflow task takes and the size of its commands.
_WORK_PER_TASK = 250_000
_WORK_PER_STEP = 100


class StepThrottle:
    def __init__(self, lineage: Lineage) -> None:
        # How many activities, children and Jobs are open. The run cannot continue as new while it has any.
        self.pending = 0
        self._pinned = 0
        self._stopping = 0
        self._pin_slots: asyncio.Semaphore | None = None
        self._lineage = lineage
        self._run = current("A definition")
        self._history_length_at_task = 0
        self._work = 0
        # Set while every step must wait, and while all but pinned ones must wait for the run to continue as new.
        self._blocked: asyncio.Event | None = None
        self._draining: asyncio.Event | None = None
        self._can_continue = True

    def spend(self, work: int) -> None:
        if self._history_length_at_task != self._run.history_length:
            self._history_length_at_task, self._work = self._run.history_length, 0
        self._work += work

    def try_acquire(self, pinned: bool) -> bool:
        """Whether another step or item may start now."""
        self.spend(0)
        if self._blocked or self._work > _WORK_PER_TASK or self.pending >= _MAX_PENDING:
            return False
        is_long = self._run.history_length > LONG_HISTORY_EVENTS or self._run.history_bytes > LONG_HISTORY_BYTES
        if not pinned and (self._draining or (is_long and self._can_continue and not self._stopping)):
            return False
        self._work += _WORK_PER_STEP
        return True

    async def acquire(self, pinned: bool) -> None:
        """Waits until another step or item may start. It may continue as new, so record finished steps first."""
        while not self.try_acquire(pinned):
            if held := self._blocked or (not pinned and self._draining):
                await held.wait()
            elif self._work > _WORK_PER_TASK:
                # A durable timer, which ends this workflow task.
                await self._block_others(asyncio.sleep(0.001))
            elif self.pending >= _MAX_PENDING:
                await self._block_others(context.wait_until(lambda: self.pending < _MAX_PENDING))
            else:
                await self._drain()

    @contextlib.contextmanager
    def one_pending(self) -> Iterator[None]:
        self.pending += 1
        try:
            yield
        finally:
            self.pending -= 1

    @contextlib.asynccontextmanager
    async def pinned(self, already: bool) -> AsyncIterator[None]:
        """Around steps that the next run could not resume, such as those under a lock. The run waits for their end."""
        if already:
            yield
            return
        self._pin_slots = self._pin_slots or asyncio.Semaphore(_MAX_PINNED)
        async with self._pin_slots:
            self._pinned += 1
            try:
                yield
            finally:
                self._pinned -= 1

    @contextlib.contextmanager
    def stopping(self) -> Iterator[None]:
        """Around the cleanup of a cancelled group. The next run would not know of the cancellation, so none begins."""
        self._stopping += 1
        try:
            yield
        finally:
            self._stopping -= 1

    async def _block_others(self, until: Awaitable[Any]) -> None:
        self._blocked = blocked = asyncio.Event()
        try:
            await until
        finally:
            self._blocked = None
            blocked.set()

    async def _drain(self) -> None:
        self._draining = draining = asyncio.Event()
        try:
            data = await self._progress_when_idle()
        finally:
            self._draining = None
            draining.set()
        if data is not None:
            # Nothing more may start. The other tasks are now cancelled, and a cancelled group would clean up.
            self._blocked = asyncio.Event()
            context.continue_as_new(None, data, retry=self._attempts_left())

    async def _progress_when_idle(self) -> bytes | None:
        """None if the run must go on."""
        # `yielded` makes the condition false at first, so `wait_until` tests it again only when nothing else can run.
        # No signal is then read, and no cancellation handled, after the progress has been written.
        yielded = asyncio.create_task(asyncio.sleep(0))
        await context.wait_until(lambda: yielded.done() and (self._stopping or not (self.pending or self._pinned)))
        if self._stopping:
            return None
        data = self._lineage.progress_for_next_run().to_bytes()
        if len(data) <= _MAX_PROGRESS_BYTES or self._run.may_send_large_values():
            return data
        context.logger.warning("The input and outputs are too large to carry into a new run, so this one goes on.")
        self._can_continue = False
        return None

    def _attempts_left(self) -> RetryPolicy | None:
        """The engine counts attempts from one again in the new run, which would otherwise be retried for ever."""
        info = context.info()
        policy = copy.copy(info.retry_policy)
        if policy and policy.maximum_attempts:
            policy.maximum_attempts -= info.attempt - 1
        return policy
