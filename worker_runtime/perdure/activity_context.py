"""The API for activity code: information about the current attempt, and heartbeats."""

import asyncio
import contextvars
from datetime import timedelta
from typing import Any

from temporalio.api.common.v1 import Payloads
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueResponse

from perdure.payloads import decode_all, decode_map, encode_all


class ActivityInfo:
    def __init__(self, task: PollActivityTaskQueueResponse, threaded: bool) -> None:
        self._task = task
        self._threaded = threaded
        # Written by the activity, on any thread, and read by the worker.
        self._details: Payloads | None = None
        self._heartbeats = 0
        # Why the attempt should stop: cancelled, timed_out, lost or worker_stopping.
        self.stop_reason: str | None = None

    @property
    def name(self) -> str:
        return self._task.activity_type.name

    @property
    def activity_id(self) -> str:
        return self._task.activity_id

    @property
    def namespace(self) -> str:
        return self._task.workflow_namespace

    @property
    def workflow_id(self) -> str:
        return self._task.workflow_execution.workflow_id

    @property
    def run_id(self) -> str:
        return self._task.workflow_execution.run_id

    @property
    def attempt(self) -> int:
        """The attempt's number, starting at 1."""
        return self._task.attempt

    @property
    def idempotency_key(self) -> str:
        """The same in every attempt of this call, and in no other call."""
        return f"{self.run_id}-{self.activity_id}"

    @property
    def timeout(self) -> timedelta:
        return self._task.start_to_close_timeout.ToTimedelta()

    @property
    def heartbeat_details(self) -> list[Any]:
        """What an earlier attempt last passed to `heartbeat`."""
        return decode_all(self._task.heartbeat_details)

    @property
    def header(self) -> dict[str, Any]:
        return decode_map(self._task.header.fields)


current_attempt: contextvars.ContextVar[ActivityInfo | None] = contextvars.ContextVar("attempt", default=None)


def activity_info() -> ActivityInfo:
    if (info := current_attempt.get()) is None:
        raise RuntimeError("activity_info() works only inside an activity that a worker is running.")
    return info


def heartbeat(*details: Any) -> None:
    """Records progress for the next attempt. In a plain `def`, raises CancelledError if the attempt should stop."""
    if (info := current_attempt.get()) is None:
        return
    if details:
        payloads = Payloads()
        encode_all(details, payloads)
        info._details = payloads
    info._heartbeats += 1
    if info._threaded and info.stop_reason:
        raise asyncio.CancelledError(info.stop_reason)


def refuse_signal_from_activity() -> None:
    if (info := current_attempt.get()) is not None:
        raise SignalFromActivity(
            f"The activity {info.name} may not send a signal, because a retry would send it twice. "
            "Return to the workflow, and signal from there:\n"
            f"    result = await {info.name}(...)\n"
            "    await the_signal.send(workflow_id, result)"
        )


class SignalFromActivity(RuntimeError):
    """Never retried, since the next attempt would do the same."""
