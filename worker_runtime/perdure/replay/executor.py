"""Feeds a history to a workflow: checks the commands that are recorded, and collects those that are new."""

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from temporalio.api.common.v1 import Payloads
from temporalio.api.enums.v1 import EventType, WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent, MarkerRecordedEventAttributes
from temporalio.api.protocol.v1 import Message
from temporalio.api.query.v1 import WorkflowQuery

from perdure.failures import QueryFailed
from perdure.payloads import ANY
from perdure.replay import commands, lifecycle
from perdure.replay.commands import ACTIVITY, BY_EVENT, TIMER, WITH_OUTCOME
from perdure.replay.deadlock_detector import DeadlockDetector
from perdure.replay.errors import Interrupt, Stalled, describe_location, waiting_location
from perdure.replay.instance import PATCH_MARKER, PendingCommand, WorkflowInstance
from perdure.replay.lifecycle import WorkflowCode
from perdure.replay.outcomes import OUTCOMES
from perdure.replay.postponing import POSTPONE_MARKER, Postponement, Postponer, Rewind
from perdure.replay.updates import Updates, read_only
from perdure_protocol.conversions import begins_rerun, nanos
from perdure_protocol.proto.worker_pb2 import Position
from perdure_protocol.signal_backlog import SIGNALS_MARKER

Result = TypeVar("Result")

_TASK_SCHEDULED = EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED
_TASK_STARTED = EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED
_TASK_COMPLETED = EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
_SIGNALED = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED
_MARKER = EventType.EVENT_TYPE_MARKER_RECORDED
_UPDATE_ACCEPTED = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_ACCEPTED
_UNEVENTFUL = frozenset([_TASK_SCHEDULED, EventType.EVENT_TYPE_ACTIVITY_TASK_STARTED])

# The worker predicts the ids that the server will give to events, and so need not read those events back.
# On the fast path, ActivityTaskStarted, ActivityTaskCompleted and WorkflowTaskScheduled precede WorkflowTaskStarted.
_EVENTS_BEFORE_FAST_PATH_TASK = 3
# WorkflowTaskStarted and WorkflowTaskCompleted precede the event of a task's first command.
_EVENTS_BEFORE_COMMANDS = 2


class Executor:
    """One run in memory. After any exception it is of no more use, and must be discarded."""

    def __init__(self, workflow: WorkflowCode, run: WorkflowInstance, watchdog: DeadlockDetector) -> None:
        self.workflow = workflow
        self.run = run
        self.next_event_id = 2
        # Of the last workflow task that the code has run in.
        self.started_event_id = 0
        # The activities and children that have no outcome yet.
        self.outstanding = 0
        # The commands of the current task, until they are confirmed.
        self.pending: list[PendingCommand] = []
        self.updates = Updates(run, workflow)
        self._watchdog = watchdog
        self._news = self._had_news = True
        self._postponer: Postponer | None = None
        self._numbered = 0
        self._before_task = (0, 0)
        lifecycle.take_over_unread(run)
        self._main = run.loop.create_task(lifecycle.main(run, workflow), context=contextvars.Context())
        if run.cancel_unheard:
            self._cancel_soon()

    def replay(self, events: Sequence[HistoryEvent]) -> None:
        """Runs the code through every completed task. Events that it has seen already are skipped."""
        end = len(events)
        # A task that has not ended may be one that the server shows but never stores.
        while end and events[end - 1].event_type in (_TASK_SCHEDULED, _TASK_STARTED):
            end -= 1
        self._enter(self._feed, events, end)

    def run_task(
        self, events: Sequence[HistoryEvent], messages: Sequence[Message] = (), postponement: Postponement | None = None
    ) -> None:
        """Replays, and then runs the task that the last event starts. Its commands are left in `pending`.

        Raises Rewind.
        """
        self._before_task = (self.next_event_id, self.started_event_id)
        self._enter(self._run_task, events, messages, postponement)

    def run_step(self, scheduled_event_id: int, result: Payloads, position: Position) -> None:
        """Runs the task that will follow an activity's result, before the server has heard of either."""
        self._settle(self.run.open.pop(scheduled_event_id), result)
        started_event_id = position.next_event_id + _EVENTS_BEFORE_FAST_PATH_TASK
        self._begin_task(started_event_id, position.time, position.history_size_bytes, position.suggest_continue_as_new)
        self._enter(self._activate)
        if self.run.reapplied:
            self._enter(self.updates.offer, ())
        self._collect()

    def confirm(self) -> None:
        """The server has recorded the pending commands."""
        event_id = self.started_event_id + _EVENTS_BEFORE_COMMANDS
        for step in self.pending:
            self._record(step, event_id)
            event_id += 1
        self.next_event_id = event_id
        self.pending = []
        self.updates.messages = []

    def forget_task(self) -> bool:
        """The server has not recorded the task, as it only rejected updates. False if the code cannot forget it."""
        self.next_event_id, self.started_event_id = self._before_task
        self.updates.messages = []
        return not self._had_news

    def query(self, query: WorkflowQuery) -> Payloads:
        return self._enter(lambda: read_only(self.run, self._answer, query))

    def discard(self) -> None:
        run = self.run
        run.discarded = run.replaying = True
        if run.loop.unfinished():
            with contextlib.suppress(Interrupt):
                self._watchdog.watch(run.loop, run.loop.unwind)
        # Breaks the reference cycles, so that the run's memory is freed without waiting for the garbage collector.
        run.loop.detach()
        del run.mailboxes

    def _enter(self, function: Callable[..., Result], *args: Any) -> Result:
        loop = self.run.loop
        try:
            return self._watchdog.watch(loop, function, *args)
        except (Exception, KeyboardInterrupt):
            raise
        except BaseException as error:
            # Such as a stray CancelledError, which the worker would take for its own.
            if isinstance(error, Interrupt) and isinstance(loop.fault, Exception):
                raise loop.fault from None
            raise Stalled(f"The workflow raised {type(error).__name__}.") from error

    def _run_task(
        self, events: Sequence[HistoryEvent], messages: Sequence[Message], postponement: Postponement | None
    ) -> None:
        self._feed(events, len(events) - 1)
        self._begin_recorded_task(events[-1])
        if postponement:
            self._postpone(postponement)
            self.run.issue(postponement.command())
        self._had_news = self._news
        self._activate()
        if messages or self.run.reapplied:
            self.updates.offer(messages)
        self._collect()

    def _feed(self, events: Sequence[HistoryEvent], end: int) -> None:
        if not end:
            return
        index = self.next_event_id - events[0].event_id
        if index < 0:
            raise Stalled(f"The history begins at event {events[0].event_id}, and event {self.next_event_id} is due.")
        while index < end:
            event = events[index]
            kind = event.event_type
            index += 1
            if kind in _UNEVENTFUL:
                continue
            if kind == _TASK_STARTED:
                if index < end and events[index].event_type == _TASK_COMPLETED:
                    index = self._replay_task(event, events, index + 1, end)
            elif outcome := OUTCOMES.get(kind):
                attributes = getattr(event, outcome.attributes)
                if step := self.run.open.pop(getattr(attributes, outcome.step_id), None):
                    self._settle(step, outcome.value(attributes, step))
            elif kind == _SIGNALED:
                signal = event.workflow_execution_signaled_event_attributes
                self.run.mailboxes.post(signal.signal_name, signal.input)
                self._news = True
            else:
                self._take_news(event)
        self.next_event_id = events[0].event_id + index

    def _replay_task(self, started: HistoryEvent, events: Sequence[HistoryEvent], index: int, end: int) -> int:
        run = self.run
        recorded = []
        run.replaying = True
        self._begin_recorded_task(started)
        while index < end and ((kind := (event := events[index]).event_type) in BY_EVENT or kind == _MARKER):
            index += 1
            if kind != _MARKER:
                recorded.append(event)
            else:
                self._replay_marker(event.marker_recorded_event_attributes)
        self._activate()
        accepted = [event for event in recorded if event.event_type == _UPDATE_ACCEPTED]
        if accepted or run.reapplied:
            self.updates.replay(accepted)
        self._collect()
        self._match(recorded, events[index - 1].event_id + 1)
        run.replaying = False
        return index

    def _replay_marker(self, marker: MarkerRecordedEventAttributes) -> None:
        if marker.marker_name == PATCH_MARKER:
            self.run.recorded_patches.add(ANY.decode_first(marker.details["id"]))
        elif marker.marker_name == SIGNALS_MARKER:
            self.run.mailboxes.replay_marker(marker)
        elif marker.marker_name == POSTPONE_MARKER:
            self._postpone(Postponement.from_marker(marker))

    def _postpone(self, postponement: Postponement) -> None:
        if self._postponer is None:
            self._postponer = self.run.loop.postponer = Postponer(self.run)
        self._postponer.add(postponement)

    def _rewind_if_updates_were_cut_off(self) -> None:
        run, postponer = self.run, self._postponer
        task, run.interrupting_task = run.interrupting_task, 0
        postponed = sorted(postponer.tasks) if postponer else []
        if not run.replaying and task not in postponed:
            raise Rewind(Postponement([*postponed, task], across_tasks=run.updates_running > 0))

    def _match(self, recorded: list[HistoryEvent], next_event_id: int) -> None:
        steps, self.pending = self.pending, []
        for step, event in zip(steps, recorded, strict=False):
            if not commands.matches(step, event):
                raise commands.divergence(event.event_id, event, step, self._last_site())
            self._record(step, event.event_id)
        if len(steps) > len(recorded):
            raise commands.divergence(next_event_id, None, steps[len(recorded)], self._last_site())
        if len(recorded) > len(steps):
            event = recorded[len(steps)]
            raise commands.divergence(event.event_id, event, None, self._last_site())

    def _last_site(self) -> tuple[str, int] | None:
        code = getattr(self.workflow.function, "__code__", None)
        return waiting_location(self._main) or (code and (code.co_filename, code.co_firstlineno))

    def _begin_recorded_task(self, event: HistoryEvent) -> None:
        attributes = event.workflow_task_started_event_attributes
        self._begin_task(
            event.event_id,
            nanos(event.event_time),
            attributes.history_size_bytes,
            attributes.suggest_continue_as_new,
        )

    def _begin_task(self, event_id: int, time: int, history_bytes: int, should_continue_as_new: bool) -> None:
        run = self.run
        run.history_length = self.started_event_id = event_id
        run.now = time
        run.history_bytes = history_bytes
        run.should_continue_as_new = should_continue_as_new
        run.mailboxes.begin_task()
        if self._postponer and not run.postponing:
            self._postponer = run.loop.postponer = None

    def _activate(self) -> None:
        self._watchdog.progress += 1
        # A task with no news may go unrecorded, so it must not even look at the conditions.
        if self._news:
            self._news = False
            self.run.loop.drain()

    def _collect(self) -> None:
        run = self.run
        if run.interrupting_task:
            self._rewind_if_updates_were_cut_off()
        self.pending = steps = list(run.issued)
        run.issued.clear()
        for step in steps:
            # Numbered only now, so that a command that was withdrawn leaves no trace.
            if step.kind == ACTIVITY:
                self._numbered += 1
                step.command.schedule_activity_task_command_attributes.activity_id = str(self._numbered)
            elif step.kind == TIMER:
                self._numbered += 1
                step.command.start_timer_command_attributes.timer_id = str(self._numbered)
        if run.closing:
            if not run.replaying:
                lifecycle.finish(run, run.closing.command)
            steps.append(run.closing)

    def _record(self, step: PendingCommand, event_id: int) -> None:
        step.event_id = event_id
        if step.kind in WITH_OUTCOME:
            self.run.open[event_id] = step
            self.outstanding += step.kind != TIMER

    def _settle(self, step: PendingCommand, value: object) -> None:
        self._news = True
        if step.started and not step.started.done:
            step.started.settle(value)
        step.settle(value)
        if step.timer:
            self.run.loop.ready.append(step.timer)
        else:
            self.outstanding -= 1

    def _take_news(self, event: HistoryEvent) -> None:
        run = self.run
        match event.event_type:
            case EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED:
                child = event.child_workflow_execution_started_event_attributes
                if started := run.open[child.initiated_event_id].started:
                    started.settle(child.workflow_execution)
            case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CANCEL_REQUESTED:
                self._cancel_soon()
            case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_ADMITTED:
                run.reapply(event)
            case EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED:
                failed = event.workflow_task_failed_event_attributes
                if failed.cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW:
                    run.reseed(failed.new_run_id)
                    if begins_rerun(failed):
                        run.time_skipped += nanos(event.event_time) - run.now
                return
            case _:
                return
        self._news = True

    def _cancel_soon(self) -> None:
        run = self.run
        run.cancel_requested = run.cancel_unheard = True
        if self._postponer and run.postponing:
            self._postponer.give_up()

        def cancel() -> None:
            run.cancel_unheard = run.continuing
            self._main.cancel()

        run.loop.call_soon(cancel)

    def _answer(self, query: WorkflowQuery) -> Payloads:
        run, name = self.run, query.query_type
        if handler := run.queries.get(name):
            return handler(query.query_args)
        if name != "__stack_trace":
            raise QueryFailed(f"The workflow has no query {name}. It has: {', '.join(run.queries) or 'none'}.")
        answer = Payloads()
        sites = (waiting_location(task) for task in run.loop.unfinished())
        ANY.encode("\n".join(describe_location(site) for site in sites if site), answer.payloads.add())
        return answer
