"""One attempt at an activity: runs its function, and returns the result or the error."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
import types
from collections.abc import Callable, Coroutine, Generator, Mapping
from typing import Any, Self, TypeVar

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueResponse

from perdure.activities import Activity
from perdure.activity_context import ActivityInfo, Scheduled, SignalFromActivity, current_attempt
from perdure.failures import ApplicationError, invalid_input, invalid_result
from perdure.middleware import around
from perdure.payloads import PayloadError
from perdure.replay.instance import WorkflowInstance
from perdure.worker.publisher import Publisher
from perdure.worker.worker_context import WorkerContext
from perdure_protocol.conversions import duration_ns
from perdure_protocol.proto.worker_pb2 import EagerActivity

Result = TypeVar("Result")

# Several threads of one attempt may publish its first items at once.
_NEW_PUBLISHER = threading.Lock()


class Attempt(ActivityInfo):
    activity: Activity[..., Any]
    heartbeat_seconds: float
    # Set when the worker admits the attempt.
    began: float
    last_heartbeat_at: float
    on_slot_released: Callable[["Attempt"], None]
    context: WorkerContext

    # Set when it runs: the part of its report that takes the result.
    result: Payloads

    # Only an eager attempt has one.
    scheduled_event_id = 0
    heartbeats_sent = 0
    heartbeat_in_flight = False
    # Whether the activity's own code has waited in the asyncio task. It may then have left a reference to the task
    # with a timer or a library, so no other activity may run in that task.
    has_waited = False
    # Made when the attempt first publishes to a stream.
    publisher: Publisher | None = None
    # Set while the function runs.
    _runner: asyncio.Task[Any] | None = None

    @classmethod
    def polled(cls, activity: Activity[..., Any], task: PollActivityTaskQueueResponse) -> Self:
        execution = task.workflow_execution
        run_id = execution.run_id or task.activity_run_id
        self = cls(task, activity.name, task.workflow_namespace, execution.workflow_id, run_id)
        self.activity, self.token = activity, task.task_token
        self._timeout_seconds = duration_ns(task.start_to_close_timeout) / 1e9
        self.heartbeat_seconds = duration_ns(task.heartbeat_timeout) / 1e9
        self.attempt, self._earlier_details = task.attempt, task.heartbeat_details
        return self

    @classmethod
    def eager(
        cls, activity: Activity[..., Any], run: WorkflowInstance, command: Scheduled, started: EagerActivity
    ) -> Self:
        self = cls(command, activity.name, run.namespace, run.workflow_id, run.run_id)
        self.activity, self.token = activity, started.task_token
        self._timeout_seconds = started.start_to_close_timeout / 1e9
        self.heartbeat_seconds = started.heartbeat_timeout / 1e9
        self.scheduled_event_id = started.scheduled_event_id
        return self

    @property
    def scheduled(self) -> Scheduled:
        return self._scheduled

    @property
    def _dependencies(self) -> Mapping[type, Any]:
        return self.context.dependencies

    @property
    def has_unsent_heartbeat(self) -> bool:
        return self._heartbeats != self.heartbeats_sent

    @property
    def reports_progress(self) -> bool:
        """Whether its own code sends heartbeats."""
        return bool(self._heartbeats or self.heartbeat_seconds)

    def is_overdue(self, now: float) -> bool:
        return 0 < self._timeout_seconds < now - self.began

    def take_details(self) -> Payloads:
        self.heartbeats_sent = self._heartbeats
        return self._earlier_details if self._details is None else self._details

    def stop(self, reason: str, *, abandon_thread: bool = False) -> None:
        first = self.stop_reason is None
        self.stop_reason = self.stop_reason or reason
        # A thread cannot be interrupted. It keeps its slot until it notices, or ends.
        if self._runner and (abandon_thread or (first and not self._threaded)):
            self._runner.cancel()

    def lose(self) -> None:
        self.stop("lost")

    @types.coroutine
    def isolate(self, coroutine: Coroutine[Any, Any, Result]) -> Generator[Any, Any, Result]:
        """Awaits a coroutine with context variables of its own, as a new asyncio task would."""
        context = contextvars.Context()
        resume: Callable[[Any], Any] = coroutine.send
        value = None
        while True:
            try:
                awaited = context.run(resume, value)
            except StopIteration as returned:
                result: Result = returned.value
                return result
            self.has_waited = not self._threaded
            try:
                resume, value = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = coroutine.throw, error

    async def run(
        self, runner: asyncio.Task[Any], threads: concurrent.futures.Executor, result: Payloads
    ) -> BaseException | None:
        """Fills in the result, or returns the error. Await it through `isolate`, in the task `runner`."""
        activity, self.result = self.activity, result
        function, signature = activity.by_position, activity.signature
        assert function
        values, given = self.context.values, self._scheduled.input
        try:
            args = signature.decode(await values.load_arguments(given, self.token) if values else given)
        except PayloadError as error:
            return invalid_input(error)
        except Exception as error:
            # A validator of one of its arguments has a bug, or the arguments cannot be loaded or decrypted.
            return error
        self._runner = runner
        current_attempt.set(self)
        try:
            if self.stop_reason:
                raise asyncio.CancelledError
            value = await (self._run_on_a_thread(threads, function, args) if activity.threaded else function(*args))
        except SignalFromActivity as error:
            failure = ApplicationError(str(error), type=type(error).__name__, non_retryable=True)
            return failure.with_traceback(error.__traceback__)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            return error
        finally:
            self._runner = None
            while runner.cancelling():
                runner.uncancel()
        try:
            self.context.connection.encoding(signature.result.append, value, result, "It")
        except Exception as error:
            return invalid_result(self.name, error)
        return None

    async def in_middleware(self, running: Coroutine[Any, Any, BaseException | None]) -> BaseException | None:
        """Wraps `run`. The middleware sees the attempt's error as an exception, and may raise another."""
        current_attempt.set(self)
        middleware, header = self.context.activity_middleware, self._scheduled.header
        try:
            with around(middleware, "run_activity", self.name, self.workflow_id, header):
                if (error := await running) is not None:
                    raise error
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as raised:
            return raised
        finally:
            # It has not begun if a middleware refused the attempt.
            running.close()
        return None

    async def _run_on_a_thread(self, threads: concurrent.futures.Executor, function: Any, args: list[Any]) -> Any:
        """A plain decorator around an `async def` may block, so it runs on a thread. Its coroutine runs on the loop."""
        self._threaded = True
        context = contextvars.copy_context()
        value = await asyncio.get_running_loop().run_in_executor(threads, context.run, _call, function, args)
        if not inspect.isawaitable(value):
            return value
        self._threaded = False
        if self.stop_reason and self._runner:
            self._runner.cancel()
        return await value

    def _release_slot(self) -> None:
        self.on_slot_released(self)

    def _publish(self, stream: str, payload: Payload) -> None:
        if self.publisher is None:
            with _NEW_PUBLISHER:
                self.publisher = self.publisher or Publisher(self.context, self.token, self.lose)
        self.publisher.add(stream, payload)


def _call(function: Any, args: list[Any]) -> Any:
    try:
        return function(*args)
    except StopIteration as error:
        # A future cannot hold StopIteration, and would never complete.
        raise RuntimeError("The activity raised StopIteration.") from error
