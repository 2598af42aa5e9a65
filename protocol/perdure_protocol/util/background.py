"""Background tasks, and loops that retry forever."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar

from perdure_protocol.errors import RETRYABLE
from perdure_protocol.util.backoff import Backoff

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Background:
    """A set of tasks that are cancelled together. If one fails, the error is logged and the others continue."""

    def __init__(self) -> None:
        # A dict, so that cancellation follows creation order and a seeded simulation is deterministic.
        self._tasks: dict[asyncio.Task[Any], None] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        # An empty context: the task must not inherit the deadline of the call that spawned it.
        task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
        self._tasks[task] = None
        task.add_done_callback(self._finished)
        return task

    async def close(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(list(self._tasks))

    def _finished(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)


def log_failure(logger: logging.Logger, error: Exception, message: str, *arguments: object) -> None:
    """Logs a failure that will be retried: an outage at debug level, and anything else as an error."""
    logger.log(logging.DEBUG if isinstance(error, RETRYABLE) else logging.ERROR, message, *arguments, exc_info=error)


async def retry_forever(attempt: Callable[[], Awaitable[Result]], max_pause: float = 2) -> Result:
    """Retries an idempotent call with backoff, until it succeeds or fails with an error that is not retryable."""
    backoff = Backoff(0.02, max_pause)
    while True:
        try:
            return await attempt()
        except RETRYABLE as error:
            log.debug("Retrying after: %s", error)
        await backoff.sleep()


async def run_forever(step: Callable[[], Awaitable[object]], pause: float) -> None:
    """Runs a step repeatedly. An error is logged and the step is retried, so that no loop stops permanently."""
    while True:
        try:
            await step()
        except RETRYABLE as error:
            log.debug("Retrying after: %s", error)
            await asyncio.sleep(0.2)
        except Exception:
            log.exception("A background step failed")
            await asyncio.sleep(1)
        await asyncio.sleep(pause)
