"""Drives one schedule: commits each action before it starts the run, and the run's id after."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TypeVar

from perdure_controller.schedules import actions
from perdure_controller.schedules.storage import StoredSchedule
from perdure_controller.schedules.workflow_client import WorkflowClient
from perdure_protocol.endpoint import long_poll_timeout
from perdure_protocol.errors import CallError, ResourceExhausted
from perdure_protocol.proto.schedule_pb2 import ScheduleRecord
from perdure_protocol.proto.worker_pb2 import RunStatus
from perdure_protocol.storage_limit import is_storage_limit
from perdure_protocol.util.background import Background, retry_forever
from perdure_protocol.util.clock import Clock

Result = TypeVar("Result")

_CATCH_UP_SECONDS = 2
_WAITING_FOR_SPACE = "Its next run waits for room in the store."


class ScheduleRunner:
    def __init__(self, stored: StoredSchedule, runs: WorkflowClient, clock: Clock, limiter: asyncio.Semaphore) -> None:
        self.stored = stored
        self.wake = asyncio.Event()
        self._runs = runs
        self._clock = clock
        self._limiter = limiter
        self._next_turn_done = asyncio.Event()

    async def turn(self, on_absent: Callable[[], object]) -> None:
        """Does all that is due, then waits until there may be more."""
        # Thousands can be due in the same second. Only a few proceed at each pass, so the event loop is not starved.
        async with self._limiter:
            await asyncio.sleep(0)
        done, self._next_turn_done = self._next_turn_done, asyncio.Event()
        self.wake.clear()
        try:
            record, open_runs = await self._run_due_actions()
        finally:
            done.set()
        if record is None:
            on_absent()
        async with Background() as watches:
            for run in open_runs:
                watches.spawn(self._watch(run))
            await self._clock.wait(self.wake, actions.next_wake(record) if record else None)

    async def catch_up(self) -> None:
        """Waits briefly for a whole turn, so that a caller sees a trigger's run, or the end of a run that it saw."""
        self.wake.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(long_poll_timeout(_CATCH_UP_SECONDS)):
                await self._next_turn_done.wait()

    async def _run_due_actions(self) -> tuple[ScheduleRecord | None, list[RunStatus]]:
        while record := await self.stored.read():
            if record.progress.starting:
                await self._start(record)
                continue
            open_runs = await self._plan(record)
            if open_runs is not None:
                await self._stop_overlapping_runs(record)
                return record, open_runs
        return None, []

    async def _start(self, seen: ScheduleRecord) -> None:
        starting = seen.progress.starting
        replies = await _gather_all(self._runs.start(seen, action) for action in starting)

        def update(record: ScheduleRecord | None) -> ScheduleRecord | None:
            # The schedule may have been deleted, and even created again, meanwhile.
            if record and record.progress.info.create_time == seen.progress.info.create_time:
                for action, reply in zip(starting, replies, strict=True):
                    if action in record.progress.starting and not isinstance(reply, ResourceExhausted):
                        actions.record_start(record, action, reply, self._clock.now())
            return record

        # The starts that got through are recorded even if others must wait. Sent again, they would take their turns.
        postponed = [reply for reply in replies if isinstance(reply, ResourceExhausted)]
        if len(postponed) < len(replies):
            await self.stored.change(update, check_ownership=False)
        if lack_of_space := next(filter(is_storage_limit, postponed), None):
            await self.stored.change(partial(_with_storage_wait, lack_of_space), check_ownership=False)
        if postponed:
            raise postponed[0]

    async def _plan(self, seen: ScheduleRecord) -> list[RunStatus] | None:
        """Takes one step. If there was none to take, returns the runs that are open."""
        # The runs are looked at after this time, so no action is skipped for a run that closed before it was due.
        now = self._clock.now()
        runs = await _gather_all(map(self._runs.latest, seen.progress.open))
        ended = [
            (action, run)
            for action, run in zip(seen.progress.open, runs, strict=True)
            if run is None or run.HasField("close_event")
        ]

        def step(record: ScheduleRecord | None) -> ScheduleRecord | None:
            if record and self.stored.record is seen:
                for action, run in ended:
                    actions.record_end(record, action, run)
                actions.plan(record, now)
            return record

        await self.stored.change(step, check_ownership=False)
        return [run for run in runs if run] if self.stored.record is seen else None

    async def _stop_overlapping_runs(self, record: ScheduleRecord) -> None:
        policies = {actions.policy_of(record, action) for action in record.progress.waiting}
        if policies & {actions.CANCEL_OTHER, actions.TERMINATE_OTHER}:
            for action in actions.running(record):
                await self._runs.stop(action, terminate=actions.TERMINATE_OTHER in policies)

    async def _watch(self, run: RunStatus) -> None:
        try:
            await retry_forever(lambda: self._runs.wait_for_close(run))
        except CallError:
            # The next turn reads the run's status. The pause keeps a persistent error from causing a busy loop.
            await asyncio.sleep(0.1)
        self.wake.set()


def _with_storage_wait(refusal: CallError, record: ScheduleRecord | None) -> ScheduleRecord | None:
    """Sets the schedule's error, only once since space is short. The first pending action that starts clears it."""
    if record and not record.progress.info.invalid_schedule_error.startswith(_WAITING_FOR_SPACE):
        record.progress.info.invalid_schedule_error = f"{_WAITING_FOR_SPACE} {refusal.message}"
    return record


async def _gather_all(calls: Iterable[Awaitable[Result]]) -> list[Result]:
    """Lets every call end before raising one's error, so that no attempt overlaps the next."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
