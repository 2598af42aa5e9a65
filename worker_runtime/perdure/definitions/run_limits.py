"""Keeps a run within the engine's limits, by holding back the next step or item, or continuing as new."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import Any

from temporalio.api.common.v1 import RetryPolicy

from perdure import context
from perdure.definitions.lineage import Lineage
from perdure_protocol import limits

# Past these the run continues as new. The rest of the history is for the work that is already under way.
LONG_HISTORY_EVENTS = 30_000
LONG_HISTORY_BYTES = limits.HISTORY_BYTES // 2

_MAX_PROGRESS_BYTES = limits.PAYLOAD_BYTES - 1024
# A Job that is being stopped has two activities.
_MAX_PENDING = limits.PENDING_PER_KIND // 2
# In the expression meter's units. It bounds both the time that one workflow task takes and the size of its commands.
_WORK_PER_TASK = 250_000
_WORK_PER_STEP = 100


class StepThrottle:
    def __init__(self, lineage: Lineage) -> None:
        # How many activities, children and Jobs are open. The run cannot continue as new while it has any.
        self.pending = 0
        self._lineage = lineage
        self._info = context.info()
        self._history_length_at_task = 0
        self._work = 0
        self._blocked: asyncio.Event | None = None
        self._can_continue = True

    def spend(self, work: int) -> None:
        if self._history_length_at_task != self._info.history_length:
            self._history_length_at_task, self._work = self._info.history_length, 0
        self._work += work

    async def acquire(self) -> None:
        """Waits until another step or item may start. It may continue as new, so record finished steps first."""
        info = self._info
        while True:
            self.spend(0)
            if self._blocked:
                await self._blocked.wait()
            elif self._work > _WORK_PER_TASK:
                # A durable timer, which ends this workflow task.
                await self._block_others(lambda: asyncio.sleep(0.001))
            elif self.pending >= _MAX_PENDING:
                await self._block_others(lambda: context.wait_until(lambda: self.pending < _MAX_PENDING))
            elif self._can_continue and (
                info.history_length > LONG_HISTORY_EVENTS or info.history_bytes > LONG_HISTORY_BYTES
            ):
                await self._block_others(self._continue_as_new)
            else:
                self._work += _WORK_PER_STEP
                return

    async def _block_others(self, until: Callable[[], Awaitable[Any]]) -> None:
        self._blocked = blocked = asyncio.Event()
        try:
            await until()
        except asyncio.CancelledError:
            self._unblock(blocked)
            raise
        self._unblock(blocked)

    def _unblock(self, blocked: asyncio.Event) -> None:
        self._blocked = None
        blocked.set()

    async def _continue_as_new(self) -> None:
        # `yielded` makes the condition false at first, so `wait_until` tests it again only when nothing else can run.
        # No signal is then read, and no cancellation handled, after the progress has been written.
        yielded = asyncio.create_task(asyncio.sleep(0))
        await context.wait_until(lambda: yielded.done() and not self.pending)
        data = self._lineage.progress_for_next_run().to_bytes()
        if len(data) <= _MAX_PROGRESS_BYTES:
            context.continue_as_new(None, data, retry=self._attempts_left())
        context.logger.warning("The input and outputs are too large to carry into a new run, so this one goes on.")
        self._can_continue = False

    def _attempts_left(self) -> RetryPolicy | None:
        """The engine counts attempts from one again in the new run, which would otherwise be retried for ever."""
        policy = copy.copy(self._info.retry_policy)
        if policy and policy.maximum_attempts:
            policy.maximum_attempts -= self._info.attempt - 1
        return policy
