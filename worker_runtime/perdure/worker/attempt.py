"""One attempt at an activity: runs its function, and says how that ended."""

import asyncio
import concurrent.futures
import contextvars
import logging
from typing import Any

from temporalio.api.common.v1 import Payloads
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueResponse

from perdure.activities import Activity
from perdure.attempts import ActivityInfo, SignalFromActivity, current_attempt
from perdure.failures import ApplicationError, invalid_input
from perdure.payloads import PayloadError

log = logging.getLogger("perdure.worker")


class Attempt(ActivityInfo):
    def __init__(self, task: PollActivityTaskQueueResponse, activity: Activity[..., Any], began: float) -> None:
        super().__init__(task, activity.threaded)
        self.task = task
        self.activity = activity
        self.began = began
        self.last_contact = began
        self.heartbeats_sent = 0
        self.contacting = False
        # Set while the function runs.
        self._runner: asyncio.Task[Any] | None = None

    @property
    def has_news(self) -> bool:
        return self._heartbeats != self.heartbeats_sent

    def take_details(self) -> Payloads:
        self.heartbeats_sent = self._heartbeats
        return self.task.heartbeat_details if self._details is None else self._details

    def stop(self, reason: str, *, abandon_thread: bool = False) -> None:
        first, self.stop_reason = self.stop_reason is None, self.stop_reason or reason
        # A thread cannot be interrupted. It keeps its slot until it notices, or ends.
        if self._runner and (abandon_thread or (first and not self._threaded)):
            self._runner.cancel()

    async def run(self, threads: concurrent.futures.Executor, result: Payloads) -> BaseException | None:
        """Fills in the result, or returns the error."""
        function, signature = self.activity.function, self.activity.signature
        assert function
        try:
            args = signature.decode(self.task.input)
        except PayloadError as error:
            return invalid_input(error)
        self._runner = runner = asyncio.current_task()
        token = current_attempt.set(self)
        try:
            if self.stop_reason:
                raise asyncio.CancelledError
            if self._threaded:
                context = contextvars.copy_context()
                value = await asyncio.get_running_loop().run_in_executor(threads, context.run, _call, function, args)
            else:
                value = await function(*args)
        except SignalFromActivity as error:
            return ApplicationError(str(error), type=type(error).__name__, non_retryable=True).with_traceback(
                error.__traceback__
            )
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            return error
        finally:
            current_attempt.reset(token)
            self._runner = None
            while runner and runner.cancelling():
                runner.uncancel()
        try:
            signature.result.encode(value, result.payloads.add())
        except PayloadError as error:
            return ApplicationError(
                f"{self.name} returned a wrong result. {error}", type="InvalidResult", non_retryable=True
            )
        return None


def _call(function: Any, args: list[Any]) -> Any:
    try:
        return function(*args)
    except StopIteration as error:
        # A future cannot hold one, and would never be done.
        raise RuntimeError("The activity raised StopIteration.") from error
