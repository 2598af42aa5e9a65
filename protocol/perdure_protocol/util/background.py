"""Work that goes on apart from the call that began it."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from perdure_protocol.errors import RETRYABLE
from perdure_protocol.util.backoff import Backoff

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Background:
    """A set of tasks that are cancelled together. One's failure is logged, and spares the rest."""

    def __init__(self) -> None:
        # A dict, so that cancellation follows creation order and a seeded simulation repeats.
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        # An empty context: the work must not inherit the deadline of whichever call set it off.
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
    """For work that will be tried again. An outage is expected, and anything else is a fault."""
    logger.log(logging.DEBUG if isinstance(error, RETRYABLE) else logging.ERROR, message, *arguments, exc_info=error)


async def retry_forever(attempt: Callable[[], Awaitable[Result]], max_pause: float = 2) -> Result:
    """Repeats an idempotent call until it is answered or refused for good."""
    backoff = Backoff(0.02, max_pause)
    while True:
        try:
            return await attempt()
        except RETRYABLE as error:
            log.debug("Retrying after: %s", error)
        await backoff.sleep()


async def run_forever(step: Callable[[], Awaitable[object]], pause: float) -> None:
    """Runs a step for ever. A step that raises is logged and tried again, so that no queue stops for good."""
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
