"""One attempt at an activity: runs its function, and returns the result or the error."""

import asyncio
import concurrent.futures
import contextvars
import inspect
from typing import Any

from temporalio.api.common.v1 import Payloads
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueResponse

from perdure.activities import Activity
from perdure.activity_context import ActivityInfo, SignalFromActivity, current_attempt
from perdure.failures import ApplicationError, invalid_input, text_of
from perdure.payloads import PayloadError


class Attempt(ActivityInfo):
    def __init__(self, task: PollActivityTaskQueueResponse, activity: Activity[..., Any], began: float) -> None:
        super().__init__(task, activity.threaded)
        self.task = task
        self.activity = activity
        self.began = began
        self.last_heartbeat_at = began
        self.heartbeats_sent = 0
        self.heartbeat_in_flight = False
        # Set while the function runs.
        self._runner: asyncio.Task[Any] | None = None

    @property
    def has_unsent_heartbeat(self) -> bool:
        return self._heartbeats != self.heartbeats_sent

    def take_details(self) -> Payloads:
        self.heartbeats_sent = self._heartbeats
        return self.task.heartbeat_details if self._details is None else self._details

    def stop(self, reason: str, *, abandon_thread: bool = False) -> None:
        first = self.stop_reason is None
        self.stop_reason = self.stop_reason or reason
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
        except Exception as error:
            # A validator of one of its arguments has a bug.
            return error
        self._runner = runner = asyncio.current_task()
        token = current_attempt.set(self)
        try:
            if self.stop_reason:
                raise asyncio.CancelledError
            value = await (self._run_on_a_thread(threads, function, args) if self._threaded else function(*args))
        except SignalFromActivity as error:
            failure = ApplicationError(str(error), type=type(error).__name__, non_retryable=True)
            return failure.with_traceback(error.__traceback__)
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
            signature.result.encode(value, result.payloads.add(), "It")
        except Exception as error:
            return ApplicationError(
                f"{self.name} returned a wrong result. {text_of(error)}", type="InvalidResult", non_retryable=True
            )
        return None

    async def _run_on_a_thread(self, threads: concurrent.futures.Executor, function: Any, args: list[Any]) -> Any:
        """A plain decorator around an `async def` may block, so it runs on a thread. Its coroutine runs on the loop."""
        context = contextvars.copy_context()
        value = await asyncio.get_running_loop().run_in_executor(threads, context.run, _call, function, args)
        if not inspect.isawaitable(value):
            return value
        self._threaded = False
        if self.stop_reason and self._runner:
            self._runner.cancel()
        return await value


def _call(function: Any, args: list[Any]) -> Any:
    try:
        return function(*args)
    except StopIteration as error:
        # A future cannot hold StopIteration, and would never complete.
        raise RuntimeError("The activity raised StopIteration.") from error
