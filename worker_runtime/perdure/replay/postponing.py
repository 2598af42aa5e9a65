"""Lets running updates finish before `continue_as_new` takes its arguments.

The call cannot wait, and its arguments are already evaluated. So a workflow task in which it meets a running update is
thrown away and run again, with the calling asyncio task postponed until the handlers are done. That is only another
order in which asyncio might have run the code, and a marker records it for replay.
"""

from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from temporalio.api.command.v1 import Command
from temporalio.api.enums.v1 import CommandType
from temporalio.api.history.v1 import MarkerRecordedEventAttributes

from perdure.payloads import ANY
from perdure.replay.loop import Callback, Task

if TYPE_CHECKING:
    from perdure.replay.run import Run

POSTPONE_MARKER = "perdure-postpone"
# Handlers that do nothing for this long are taken to be waiting for the postponed task itself.
_IDLE_SECONDS = 10

# True in an update's handler, and in the tasks that it creates.
in_update: ContextVar[bool] = ContextVar("in_update", default=False)


class Postponement(NamedTuple):
    # By their order of creation.
    tasks: list[int]
    # False if the handlers need no later workflow task to finish.
    across_tasks: bool

    def command(self) -> Command:
        command = Command(command_type=CommandType.COMMAND_TYPE_RECORD_MARKER)
        marker = command.record_marker_command_attributes
        marker.marker_name = POSTPONE_MARKER
        ANY.encode(self._asdict(), marker.details["postponement"].payloads.add())
        return command

    @classmethod
    def from_marker(cls, marker: MarkerRecordedEventAttributes) -> "Postponement":
        return cls(**ANY.decode_first(marker.details["postponement"]))


class Rewind(Exception):
    """The workflow task must be run again, on a new executor, with this postponement."""

    def __init__(self, postponement: Postponement) -> None:
        self.postponement = postponement


class Postponer:
    def __init__(self, run: "Run") -> None:
        self.tasks: set[int] = set()
        self.across_tasks = False
        self.parked: list[Callback] = []
        self._run = run
        self._given_up = False
        self._timer: Callback | None = None
        self._steps_seen = 0

    def add(self, postponement: Postponement) -> None:
        self.tasks.update(postponement.tasks)
        self.across_tasks |= postponement.across_tasks

    def park(self, callback: Callback) -> bool:
        """Takes the callback if it would resume a postponed task."""
        task = getattr(callback.function, "__self__", None)
        if self._run.updates_running and not self._given_up and isinstance(task, Task) and task.order in self.tasks:
            self.parked.append(callback)
            return True
        return False

    def resume(self) -> bool:
        """For when everything else waits. Says whether there is more to run."""
        if not self.parked:
            return False
        run = self._run
        if run.updates_running and self.across_tasks and not self._given_up:
            if self._timer is None:
                self._watch(_IDLE_SECONDS)
            return False
        self._given_up = run.updates_running > 0
        if timer := self._timer:
            self._timer = None
            timer.cancel()
        run.loop.ready.extend(self.parked)
        self.parked.clear()
        return True

    def _watch(self, seconds: float) -> None:
        self._steps_seen = self._run.update_steps
        self._timer = self._run.start_timer(seconds, self._check_progress, (seconds,), None)

    def _check_progress(self, seconds: float) -> None:
        run = self._run
        is_waiting = run.updates_receiving or any(step.for_update for step in run.open.values())
        if is_waiting or run.update_steps != self._steps_seen:
            # Ever more seldom, so that a long handler adds few events.
            self._watch(seconds * 2)
        else:
            self._given_up = True
