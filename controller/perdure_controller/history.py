"""A History host: its runs, its queues, and the calls that it serves."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from perdure_cluster.deployments import Deployments
from perdure_cluster.namespaces import Namespaces
from perdure_cluster.policies import Policies
from perdure_cluster.reader import BatchedReader
from perdure_cluster.store import Store
from perdure_cluster.tenure import ShardTenure
from perdure_controller.api import (
    activities,
    backlog,
    concurrency,
    family,
    queries,
    reads,
    removal,
    repair,
    reset,
    starts,
    steering,
    updates,
    workflow_tasks,
)
from perdure_controller.api.context import Context
from perdure_controller.custody import Custody
from perdure_controller.host import backpressure
from perdure_controller.host.events import Events
from perdure_controller.host.intake import Intake
from perdure_controller.host.placement import Placement
from perdure_controller.host.runs import Runs
from perdure_controller.machine import deadlines
from perdure_controller.queues import housekeeping, places, sessions
from perdure_controller.queues.due import DueIndex
from perdure_controller.queues.outbox import OutboxQueue
from perdure_controller.queues.purging import Purger
from perdure_controller.queues.recovery import Recovery
from perdure_controller.queues.retention import Retention
from perdure_controller.queues.timers import TimerQueue
from perdure_controller.queues.transfer import TransferQueue
from perdure_controller.schedules import Schedules
from perdure_controller.storage.loading import RunReader
from perdure_controller.storage.usage import Usage
from perdure_protocol import calls, repair_calls
from perdure_protocol.background import Background, repeat
from perdure_protocol.clock import Clock
from perdure_protocol.endpoint import Call, Handlers, Routes
from perdure_protocol.errors import Moved, Unavailable
from perdure_protocol.names import SHARDS

_KEY_SECONDS = 10

_HANDLERS: dict[Call[Any, Any], Callable[[Context, Any], Awaitable[Any]]] = {
    calls.START: starts.start,
    calls.START_CHILD: starts.start_child,
    calls.SIGNAL_WITH_START: starts.signal_with_start,
    calls.SIGNAL: steering.signal,
    calls.CANCEL: steering.cancel,
    calls.TERMINATE: steering.terminate,
    calls.PAUSE: steering.pause,
    calls.UNPAUSE: steering.unpause,
    calls.UPDATE_OPTIONS: steering.update_options,
    calls.DELETE: removal.delete,
    calls.RETIRE_RUN: removal.retire,
    repair_calls.PURGE: removal.purge,
    repair_calls.RERUN: repair.rerun,
    repair_calls.VERIFY: repair.verify,
    calls.ADMIT: concurrency.admit,
    calls.DELIVER: steering.deliver,
    calls.REPORT_CHILD_CLOSED: family.child_closed,
    calls.ASK_AFTER_CHILD: family.ask_after_child,
    calls.RESET: reset.reset,
    calls.QUERY: queries.query,
    calls.ANSWER_QUERY: queries.answer,
    calls.UPDATE: updates.update,
    calls.POLL_UPDATE: updates.poll,
    calls.UPDATE_WITH_START: updates.update_with_start,
    calls.DESCRIBE: reads.describe,
    calls.WATCH_RUN: reads.watch,
    calls.GET_HISTORY: reads.history,
    calls.GET_HISTORY_REVERSE: reads.history_reverse,
    calls.START_WORKFLOW_TASK: workflow_tasks.start,
    calls.COMPLETE_WORKFLOW_TASK: workflow_tasks.complete,
    calls.ADVANCE: workflow_tasks.advance,
    calls.FAIL_WORKFLOW_TASK: workflow_tasks.fail,
    calls.RESET_STICKY: workflow_tasks.reset_sticky,
    calls.LIST_BACKLOG: backlog.list_backlog,
    calls.LIST_TASK_QUEUES: backlog.list_queues,
    calls.START_ACTIVITY_TASK: activities.start,
    calls.HEARTBEAT: activities.heartbeat,
    calls.COMPLETE_ACTIVITY: activities.complete,
    calls.FAIL_ACTIVITY: activities.fail,
    calls.CONFIRM_ACTIVITY_CANCELED: activities.confirm_canceled,
    calls.RECLAIM_TASK: activities.reclaim,
    calls.RELEASE_TASK: activities.release,
}


class History:
    def __init__(
        self,
        store: Store,
        tenure: ShardTenure,
        routes: Routes,
        namespaces: Namespaces,
        deployments: Deployments,
        clock: Clock,
        new_id: Callable[[], str],
        policies: Policies,
        custody: Custody,
    ) -> None:
        self._background = background = Background()
        self._signer = custody.signer
        reader, placement = BatchedReader(store), Placement(deployments)
        stored = RunReader(reader, custody)
        events = Events(stored)
        self.runs = runs = Runs(tenure, stored, policies, placement, clock, background)
        intake = Intake(runs)
        self._usage = Usage(store)
        self._backpressure = backpressure.Backpressure(runs, custody.space, self._usage)
        TransferQueue(runs, placement, routes, background, intake.note_backlog)
        purger = Purger(runs, events, custody.archive, routes, background)
        self._places = places.PlaceKeeper(runs, store, reader, policies, routes, background)
        self._retention = Retention(runs, store, reader, namespaces, policies, routes)
        OutboxQueue(runs, routes, background)
        self._timers = TimerQueue(runs)
        self._due = DueIndex(runs, reader)
        self._sessions = sessions.SessionWatch(runs)
        # Last, since it may let go of a run that the others have yet to see.
        self._housekeeping = housekeeping.Housekeeping(runs)
        self._recovery = Recovery(runs, tenure, reader, self._due)
        self._schedules = Schedules(store, tenure, routes, clock)

        self.handlers = Handlers()
        context = Context(
            runs,
            intake,
            stored,
            events,
            placement,
            purger,
            routes,
            namespaces,
            deployments,
            policies,
            new_id,
            self._backpressure.check_start,
        )
        for call, handler in _HANDLERS.items():
            self.handlers.add(call, self._backpressure.metered(functools.partial(handler, context)))
        self.handlers.add(calls.REPORT_SESSIONS, self._sessions.report)
        self._schedules.register(self.handlers)

    def start(self) -> None:
        for loop in (self.runs.committer, self._timers, self._due, self._recovery, self.runs.cache.known_ids):
            self._background.spawn(repeat(loop.run, 0))
        self._background.spawn(repeat(self._housekeeping.tick, housekeeping.TICK_SECONDS))
        self._background.spawn(repeat(self._sessions.tick, sessions.TICK_SECONDS))
        self._background.spawn(repeat(self._places.sweep, places.SWEEP_SECONDS))
        self._background.spawn(repeat(self._retention.sweep, 0))
        self._background.spawn(self._usage.shared.run())
        for step in (self._backpressure.tick, self._backpressure.share_usage):
            self._background.spawn(repeat(step, backpressure.TICK_SECONDS))
        if self._signer:
            self._background.spawn(repeat(self._signer.look_for_keys, _KEY_SECONDS))

    async def close(self) -> None:
        await self._schedules.close()
        await self._background.close()
        for workflow in self.runs.cache.in_shards(frozenset(range(SHARDS))):
            self.runs.cache.drop(workflow, Unavailable("This host is stopping."))

    def gained(self, shards: list[int]) -> None:
        self._recovery.recover(shards)
        self._schedules.gained(shards)

    def lost(self, shards: list[int]) -> None:
        for workflow in self.runs.cache.in_shards(frozenset(shards)):
            self.runs.cache.drop(workflow, Moved(f"Shard {workflow.shard} has moved."))
        self._due.forget(shards)
        self.runs.cache.known_ids.forget(shards)
        self._schedules.lost(shards)

    def next_wake(self) -> int | None:
        """The time of the earliest deadline, if nothing can happen before it. For tests that skip time."""
        times = [self._due.earliest()]
        for resident in self.runs.cache.residents:
            run, workflow = resident.run, resident.workflow
            working = (run.task is not None and not run.task.backing_off) or any(
                not activity.progress.backing_off for activity in run.activities.values()
            )
            if (
                (working and not (run.paused or run.queued))
                or run.outbox
                or run.queries
                or workflow.changed
                or workflow.committing
            ):
                return None
            times.append(deadlines.earliest(run))
        return None if self._due.waking else min(filter(None, times), default=None)
