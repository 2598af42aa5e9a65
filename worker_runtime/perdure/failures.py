"""The errors that cross between workflows, activities and clients, and their form in a history."""

import asyncio
import traceback
from datetime import timedelta
from types import TracebackType
from typing import Any

from temporalio.api.enums.v1 import TimeoutType
from temporalio.api.failure.v1 import Failure as FailureMessage

from perdure.options import Seconds, as_timedelta
from perdure.payloads import PayloadError, decode_all, encode_all

_DEEPEST_CAUSE = 20
_LONGEST_TEXT = 16_000


class Failure(Exception):
    """An outcome rather than a bug: one that a workflow does not catch ends its run."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message
        self.remote_traceback = ""
        # What this was read from, so that passing it on loses nothing.
        self._recorded: FailureMessage | None = None

    @property
    def cause(self) -> BaseException | None:
        return self.__cause__

    @property
    def root_cause(self) -> "Failure":
        return self.__cause__.root_cause if isinstance(self.__cause__, Failure) else self


class ApplicationError(Failure):
    """Raise it to fail a run or an attempt. Any other exception from an activity arrives as one, with its `type`."""

    def __init__(
        self,
        message: str,
        *details: Any,
        type: str | None = None,
        non_retryable: bool = False,
        retry_after: Seconds | None = None,
    ) -> None:
        super().__init__(message)
        self.details = details
        self.type = type or self.__class__.__name__
        self.non_retryable = non_retryable
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.message if self.type == type(self).__name__ else f"{self.type}: {self.message}"


class TimedOut(Failure):
    """`kind` is start_to_close, schedule_to_start, schedule_to_close or heartbeat."""

    def __init__(self, message: str, kind: str = "start_to_close") -> None:
        super().__init__(message)
        self.kind = kind


class Cancelled(Failure):
    """An activity or a run was cancelled. A workflow that raises it ends as cancelled."""


class Terminated(Failure):
    """A run was terminated."""


class AlreadyStarted(Failure):
    """The workflow id is taken."""


class _Wrapper(Failure):
    def __str__(self) -> str:
        return f"{self.message}: {self.__cause__}" if self.__cause__ else self.message


class ActivityError(_Wrapper):
    """An activity failed for good. `cause` says how."""

    def __init__(self, activity: str) -> None:
        super().__init__(f"The activity {activity} failed")
        self.activity = activity


class ChildError(_Wrapper):
    """A child workflow did not complete. `cause` says why."""

    def __init__(self, workflow_id: str) -> None:
        super().__init__(f"The child workflow {workflow_id} failed")
        self.workflow_id = workflow_id


class WorkflowFailed(_Wrapper):
    """The run that a client waited for did not complete. `cause` says why."""

    def __init__(self, workflow_id: str) -> None:
        super().__init__(f"The workflow {workflow_id} failed")
        self.workflow_id = workflow_id


class UpdateFailed(_Wrapper):
    """An update was rejected, or its handler failed. `cause` says why."""


class QueryFailed(Failure):
    """The run has no such query, or its handler raised."""


def invalid_input(error: PayloadError) -> ApplicationError:
    return ApplicationError(str(error), type="InvalidInput", non_retryable=True)


def write_failure(error: BaseException, into: FailureMessage, depth: int = 0) -> None:
    if isinstance(error, Failure) and error._recorded is not None:
        into.CopyFrom(error._recorded)
        return
    into.source = "perdure"
    into.message = _bounded(error.message if isinstance(error, Failure) else str(error) or type(error).__name__)
    into.stack_trace = _bounded("".join(traceback.format_tb(_past_the_runtime(error.__traceback__))))
    if isinstance(error, Cancelled | asyncio.CancelledError):
        into.canceled_failure_info.SetInParent()
    elif isinstance(error, ApplicationError):
        _write_application_error(error, into)
    else:
        into.application_failure_info.type = type(error).__name__
    if isinstance(error, BaseExceptionGroup):
        cause: BaseException | None = error.exceptions[0]
    else:
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause is not None and depth < _DEEPEST_CAUSE and not isinstance(cause, asyncio.CancelledError):
        write_failure(cause, into.cause, depth + 1)


def _past_the_runtime(frames: TracebackType | None) -> TracebackType | None:
    """The worker's own frames, which lead to the user's code, tell its author nothing."""
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("perdure.worker.", "perdure.replay.")):
        frames = frames.tb_next
    return frames


def _write_application_error(error: ApplicationError, into: FailureMessage) -> None:
    info = into.application_failure_info
    info.type = error.type
    info.non_retryable = error.non_retryable
    if error.retry_after is not None:
        info.next_retry_delay.FromTimedelta(as_timedelta(error.retry_after))
    try:
        encode_all(error.details, info.details)
    except PayloadError as problem:
        info.ClearField("details")
        into.message += f" (Its details were left out. {problem})"


def read_failure(recorded: FailureMessage) -> Failure:
    error = _error_for(recorded)
    error._recorded = recorded
    if recorded.stack_trace:
        error.remote_traceback = recorded.stack_trace
        error.add_note(f"Remote traceback:\n{recorded.stack_trace.rstrip()}")
    if recorded.HasField("cause"):
        error.__cause__ = read_failure(recorded.cause)
    return error


def _error_for(recorded: FailureMessage) -> Failure:
    message = recorded.message
    match recorded.WhichOneof("failure_info"):
        case "application_failure_info":
            info = recorded.application_failure_info
            try:
                details = decode_all(info.details)
            except PayloadError:
                details = list(info.details.payloads)
            delay: timedelta = info.next_retry_delay.ToTimedelta()
            return ApplicationError(
                message, *details, type=info.type, non_retryable=info.non_retryable, retry_after=delay or None
            )
        case "timeout_failure_info":
            kind = TimeoutType.Name(recorded.timeout_failure_info.timeout_type)
            return TimedOut(message, kind.removeprefix("TIMEOUT_TYPE_").lower())
        case "canceled_failure_info":
            return Cancelled(message)
        case "terminated_failure_info":
            return Terminated(message)
        case "activity_failure_info":
            return ActivityError(recorded.activity_failure_info.activity_type.name)
        case "child_workflow_execution_failure_info":
            return ChildError(recorded.child_workflow_execution_failure_info.workflow_execution.workflow_id)
    return Failure(message)


def _bounded(text: str) -> str:
    # A file name or a message can hold half a surrogate pair, which protobuf refuses.
    text = text.encode(errors="backslashreplace").decode()
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
