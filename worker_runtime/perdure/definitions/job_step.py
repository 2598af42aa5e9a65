"""The workflow's side of a job step."""

import asyncio
import contextlib
import math
import re
import uuid
from typing import Any

import perdure
from perdure.definitions import jobs
from perdure.definitions.activities import create_job, release_job, stop_job, wait_for_job
from perdure.definitions.crew import to_the_end, within

# Kubernetes stops the pod itself if no worker is there to, but the run's own timer should come first.
_DEADLINE_MARGIN_SECONDS = 10


class Vanished(Exception):
    """Nobody knows how the Job ended."""


class JobAttempt:
    def __init__(self, step: str) -> None:
        self.name = f"{re.sub('[^a-z0-9]+', '-', step.lower())[:40].strip('-')}-{uuid.uuid4().hex[:12]}"
        self._step = step
        self._log_tail = ""

    async def run(self, template: dict[str, Any], keep_seconds: int, seconds: float | None) -> Any:
        try:
            output = await within(seconds, self._create_and_wait(template, seconds))
        except perdure.TimedOut:
            raise perdure.TimedOut(f"The Job {self.name} timed out, and was stopped.{self._log_tail}") from None
        except perdure.ActivityError as error:
            if error.activity == wait_for_job.name:
                await self._release(keep_seconds)
            raise
        await self._release(keep_seconds)
        return output

    async def _create_and_wait(self, template: dict[str, Any], seconds: float | None) -> Any:
        deadline = None if seconds is None else math.ceil(seconds) + _DEADLINE_MARGIN_SECONDS
        try:
            uid = await create_job.options(summary=self._step)(self.name, template, deadline)
        except asyncio.CancelledError:
            # If it exists at all it is suspended, so nothing depends on its going.
            with contextlib.suppress(perdure.ActivityError):
                await stop_job.options(retry=perdure.RetryPolicy(max_attempts=1), total_timeout=30)(self.name)
            raise
        try:
            return await wait_for_job(self.name, uid)
        except asyncio.CancelledError:
            self._log_tail = await stop_job(self.name)
            raise
        except perdure.ActivityError as error:
            if isinstance(error.cause, perdure.ApplicationError) and error.cause.type == jobs.VANISHED:
                # Its pods may outlive it.
                await to_the_end(stop_job(self.name))
                raise Vanished(error.cause.message) from None
            raise

    async def _release(self, keep_seconds: int) -> None:
        # Failing that, the Job is merely kept for longer.
        with contextlib.suppress(perdure.ActivityError):
            await release_job(self.name, keep_seconds)
