"""Lets running updates finish before `continue_as_new` takes its arguments.

The call cannot wait, and its arguments are already evaluated. So a workflow task in which it meets a running update is
thrown away and run again, with the calling asyncio task postponed until the handlers are done. That is only another
order in which asyncio might have run the code, and a marker records it for replay.
"""

from typing import NamedTuple

from temporalio.api.enums.v1 import CommandType
from temporalio.api.history.v1 import MarkerRecordedEventAttributes

from perdure.payloads import ANY
from perdure.replay.instance import WorkflowInstance
from perdure.replay.loop import Callback, Task

POSTPONE_MARKER = "perdure-postpone"
_MARKER = CommandType.COMMAND_TYPE_RECORD_MARKER
# Handlers are checked this long after the call, and then at twice the last interval. One that waits for nothing
# outside the workflow must be waiting for the postponed task. Timers and signals excuse a handler for about a minute,
# and activities and children for about an hour and a half, since a handler may be polling for that task's work.
_FIRST_CHECK_SECONDS = 10
_MAX_WAITING_INTERVAL = 40
_MAX_WORKING_INTERVAL = 2560


class Postponement(NamedTuple):
    # The asyncio tasks to postpone, identified by their order of creation.
    tasks: list[int]
    # False if the handlers need no later workflow task to finish.
    across_tasks: bool

    def record(self, run: WorkflowInstance) -> None:
        run.issue_marker(POSTPONE_MARKER, "postponement", self._asdict())

    @classmethod
    def from_marker(cls, marker: MarkerRecordedEventAttributes) -> "Postponement":
        return cls(**ANY.decode_first(marker.details["postponement"]))


class Rewind(Exception):
    """The workflow task must be run again, on a new executor, with this postponement."""

    def __init__(self, postponement: Postponement) -> None:
        self.postponement = postponement


class Postponer:
    def __init__(self, run: WorkflowInstance) -> None:
        self.tasks: set[int] = set()
        self.across_tasks = False
        self.parked: list[Callback] = []
        self._run = run
        self._given_up = False
        self._timer: Callback | None = None
        self._elapsed_interval = 0.0

    def add(self, postponement: Postponement) -> None:
        self.tasks.update(postponement.tasks)
        self.across_tasks |= postponement.across_tasks

    def park(self, callback: Callback) -> bool:
        """Holds back a callback that would resume a postponed task or fire its timer. Returns whether it did."""
        task = getattr(callback, "task", None) or getattr(callback.function, "__self__", None)
        if self._run.updates_running and not self._given_up and isinstance(task, Task) and task.order in self.tasks:
            self.parked.append(callback)
            return True
        return False

    def resume(self) -> bool:
        """Called when all other tasks are blocked. Returns whether it released the parked callbacks."""
        if not self.parked:
            return False
        run = self._run
        if run.updates_running and self.across_tasks and not self._given_up:
            if self._timer is None:
                self._schedule_check(_FIRST_CHECK_SECONDS)
            if not self._elapsed_interval or self._keeps_waiting():
                return False
        self._given_up, self._elapsed_interval = run.updates_running > 0, 0
        if timer := self._timer:
            self._timer = None
            timer.cancel()
        run.loop.ready.extend(self.parked)
        self.parked.clear()
        return True

    def give_up(self) -> None:
        self._given_up = True

    def _schedule_check(self, seconds: float) -> None:
        self._timer = self._run.start_timer(seconds, self._end_interval, (seconds,), None)

    def _end_interval(self, seconds: float) -> None:
        # `resume` checks the handlers only after they have run, as one may be between two commands now.
        self._elapsed_interval = seconds

    def _keeps_waiting(self) -> bool:
        run = self._run
        seconds, self._elapsed_interval = self._elapsed_interval, 0
        # Markers are not issued in a replay, so they must not count.
        issued = [
            pending for pending in (*run.open.values(), *run.issued) if pending.for_update and pending.kind != _MARKER
        ]
        if any(pending.timer is None for pending in issued):
            limit = _MAX_WORKING_INTERVAL
        else:
            limit = _MAX_WAITING_INTERVAL if issued or run.updates_receiving else 0
        if seconds >= limit:
            return False
        if seconds == _MAX_WAITING_INTERVAL:
            run.warn(f"continue_as_new() has waited over a minute for running updates: {run.updates_running}.")
        self._schedule_check(seconds * 2)
        return True
