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
from perdure.middleware import around
from perdure.payloads import ANY
from perdure.replay import commands, lifecycle
from perdure.replay.commands import BY_EVENT, TIMER, WITH_OUTCOME
from perdure.replay.deadlock_detector import DeadlockDetector
from perdure.replay.errors import Interrupt, SourceLocation, Stalled, describe_location, waiting_location
from perdure.replay.instance import PATCH_MARKER, PendingActivity, PendingCommand, WorkflowInstance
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
_IGNORED_EVENTS = frozenset([_TASK_SCHEDULED, EventType.EVENT_TYPE_ACTIVITY_TASK_STARTED])

# The worker predicts the ids that the server will give to events, and so need not read those events back.
# On the fast path, ActivityTaskStarted, ActivityTaskCompleted and WorkflowTaskScheduled precede WorkflowTaskStarted.
_EVENTS_BEFORE_FAST_PATH_TASK = 3
# WorkflowTaskStarted and WorkflowTaskCompleted precede the event of a task's first command.
_EVENTS_BEFORE_COMMANDS = 2


class Executor:
    """Runs one workflow instance. After any exception, it must be discarded."""

    def __init__(self, workflow: WorkflowCode, run: WorkflowInstance, detector: DeadlockDetector) -> None:
        self.workflow = workflow
        self.run = run
        self.next_event_id = 2
        # The WorkflowTaskStarted event of the last task that the code ran in.
        self.started_event_id = 0
        # How many activities and children have no outcome yet.
        self.outstanding = 0
        # The commands of the current task, until they are confirmed.
        self.pending: list[PendingCommand] = []
        self.updates = Updates(run, workflow)
        self._detector = detector
        self._has_new_events = self._task_had_new_events = True
        self._postponer: Postponer | None = None
        self._last_command_id = 0
        self._before_task = (0, 0)
        lifecycle.inherit_unread(run)
        self._main = run.loop.create_task(lifecycle.main(run, workflow), context=contextvars.Context())
        if run.cancel_undelivered:
            self._cancel_soon()

    def replay(self, events: Sequence[HistoryEvent]) -> None:
        """Runs the code through every completed task. Events that it has seen already are skipped."""
        end = len(events)
        # A trailing unfinished task may be transient or speculative, and so never be stored.
        while end and events[end - 1].event_type in (_TASK_SCHEDULED, _TASK_STARTED):
            end -= 1
        if end:
            self._enter(self._apply_events, events, end)

    def run_task(
        self, events: Sequence[HistoryEvent], messages: Sequence[Message] = (), postponement: Postponement | None = None
    ) -> None:
        """Replays, and then runs the task that the last event starts. Its commands are left in `pending`.

        Raises Rewind.
        """
        self._before_task = (self.next_event_id, self.started_event_id)
        self._enter(self._run_task, events, messages, postponement)

    def run_fast_path_task(self, scheduled_event_id: int, result: Payloads, position: Position) -> None:
        """Runs the task that will follow an activity's result, before the server has recorded either."""
        self._resolve(self.run.open.pop(scheduled_event_id), result)
        started_event_id = position.next_event_id + _EVENTS_BEFORE_FAST_PATH_TASK
        self._begin_task(started_event_id, position.time, position.history_size_bytes, position.suggest_continue_as_new)
        self._has_new_events = False
        self._enter(self.run.loop.drain)
        if self.run.reapplied:
            self._enter(self.updates.offer, ())
        self._collect_commands()

    def confirm(self) -> None:
        """Notes that the server has recorded the pending commands."""
        event_id = self.started_event_id + _EVENTS_BEFORE_COMMANDS
        for each in self.pending:
            self._record(each, event_id)
            event_id += 1
        self.next_event_id = event_id
        self.pending = []
        self.updates.messages = []

    def forget_task(self) -> bool:
        """Rolls back a speculative task that the server dropped. Returns False if workflow code ran in it."""
        self.next_event_id, self.started_event_id = self._before_task
        self.updates.messages = []
        return not self._task_had_new_events

    def query(self, query: WorkflowQuery) -> Payloads:
        return self._enter(lambda: read_only(self.run, self._answer, query))

    def discard(self) -> None:
        run = self.run
        run.discarded = run.replaying = True
        if run.loop.unfinished():
            with contextlib.suppress(Interrupt):
                run.loop.within(self._detector.watch, run.loop.unwind, ())
        # Breaks the reference cycles, so that the run's memory is freed without waiting for the garbage collector.
        run.loop.detach()
        del run.mailboxes
        for pending in (*run.open.values(), *run.issued, *self.pending):
            pending.timer = None
        for references in (run.open, run.issued, run.queries, run.updates, run.validators):
            references.clear()

    def _enter(self, function: Callable[..., Result], *args: Any) -> Result:
        loop = self.run.loop
        try:
            return loop.within(self._detector.watch, function, args)
        except (Exception, KeyboardInterrupt):
            raise
        except BaseException as error:
            # A stray CancelledError, for example, must not look like the worker's own cancellation.
            if isinstance(error, Interrupt) and isinstance(loop.fault, Exception):
                raise loop.fault from None
            raise Stalled(f"The workflow raised {type(error).__name__}.") from error

    def _run_task(
        self, events: Sequence[HistoryEvent], messages: Sequence[Message], postponement: Postponement | None
    ) -> None:
        self._apply_events(events, len(events) - 1)
        self._begin_recorded_task(events[-1])
        if postponement:
            self._postpone(postponement)
            postponement.record(self.run)
        self._task_had_new_events = self._has_new_events
        self._activate()
        if messages or self.run.reapplied:
            self.updates.offer(messages)
        self._collect_commands()

    def _apply_events(self, events: Sequence[HistoryEvent], end: int) -> None:
        if not end:
            return
        index = self.next_event_id - events[0].event_id
        if index < 0:
            raise Stalled(f"The history begins at event {events[0].event_id}, and event {self.next_event_id} is due.")
        while index < end:
            event = events[index]
            kind = event.event_type
            index += 1
            if kind in _IGNORED_EVENTS:
                continue
            if kind == _TASK_STARTED:
                if index < end and events[index].event_type == _TASK_COMPLETED:
                    index = self._replay_task(event, events, index + 1, end)
            elif outcome := OUTCOMES.get(kind):
                attributes = getattr(event, outcome.attributes)
                if pending := self.run.open.pop(getattr(attributes, outcome.command_id), None):
                    self._resolve(pending, outcome.value(attributes, pending))
            elif kind == _SIGNALED:
                signal = event.workflow_execution_signaled_event_attributes
                self.run.mailboxes.post(signal.signal_name, signal.input)
                self._has_new_events = True
            else:
                self._apply_other_event(event)
        self.next_event_id = events[0].event_id + index

    def _replay_task(self, started: HistoryEvent, events: Sequence[HistoryEvent], index: int, end: int) -> int:
        run = self.run
        recorded = []
        run.replaying = True
        self._begin_recorded_task(started)
        while index < end:
            event = events[index]
            if event.event_type in BY_EVENT:
                recorded.append(event)
            elif event.event_type == _MARKER:
                self._replay_marker(event.marker_recorded_event_attributes)
            else:
                break
            index += 1
        self._activate()
        accepted = [event for event in recorded if event.event_type == _UPDATE_ACCEPTED]
        if accepted or run.reapplied:
            self.updates.replay(accepted)
        self._collect_commands()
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
        issued, self.pending = self.pending, []
        for pending, event in zip(issued, recorded, strict=False):
            if not commands.matches(pending, event):
                raise commands.divergence(event.event_id, event, pending, self._last_location())
            self._record(pending, event.event_id)
        if len(issued) > len(recorded):
            raise commands.divergence(next_event_id, None, issued[len(recorded)], self._last_location())
        if len(recorded) > len(issued):
            event = recorded[len(issued)]
            raise commands.divergence(event.event_id, event, None, self._last_location())

    def _last_location(self) -> SourceLocation | None:
        code = getattr(self.workflow.function, "__code__", None)
        return waiting_location(self._main) or ((code.co_filename, code.co_firstlineno) if code else None)

    def _begin_recorded_task(self, event: HistoryEvent) -> None:
        task = event.workflow_task_started_event_attributes
        self._begin_task(event.event_id, nanos(event.event_time), task.history_size_bytes, task.suggest_continue_as_new)

    def _begin_task(self, event_id: int, time: int, history_bytes: int, should_continue_as_new: bool) -> None:
        run = self.run
        run.history_length = self.started_event_id = event_id
        run.now = time
        run.history_bytes = history_bytes
        run.should_continue_as_new = should_continue_as_new
        if run.mailboxes.by_name:
            run.mailboxes.begin_task()
        if self._postponer and not run.postponing:
            self._postponer = run.loop.postponer = None

    def _activate(self) -> None:
        self._detector.progress += 1
        # A task with no new events may be speculative and go unrecorded, so it must not even test the conditions.
        if self._has_new_events:
            self._has_new_events = False
            self.run.loop.drain()

    def _collect_commands(self) -> None:
        run = self.run
        if run.interrupting_task:
            self._rewind_if_updates_were_cut_off()
        self.pending = issued = list(run.issued)
        run.issued.clear()
        for pending in issued:
            # Numbered only now, so that a command that was withdrawn leaves no trace.
            if type(pending) is PendingActivity:
                self._last_command_id += 1
                pending.activity_id = pending.attributes.activity_id = str(self._last_command_id)
            elif pending.kind == TIMER:
                self._last_command_id += 1
                pending.command.start_timer_command_attributes.timer_id = str(self._last_command_id)
        if run.closing:
            if not run.replaying:
                lifecycle.finish(run, run.closing.command)
            issued.append(run.closing)

    def _record(self, pending: PendingCommand, event_id: int) -> None:
        pending.event_id = event_id
        if pending.kind in WITH_OUTCOME:
            self.run.open[event_id] = pending
            if pending.kind != TIMER:
                self.outstanding += 1

    def _resolve(self, pending: PendingCommand, value: object) -> None:
        self._has_new_events = True
        if pending.started and not pending.started.done:
            pending.started.resolve(value)
        pending.resolve(value)
        if pending.timer:
            self.run.loop.ready.append(pending.timer)
            # The two refer to each other, and would otherwise wait for the garbage collector.
            pending.timer = None
        else:
            self.outstanding -= 1

    def _apply_other_event(self, event: HistoryEvent) -> None:
        run = self.run
        match event.event_type:
            case EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED:
                child = event.child_workflow_execution_started_event_attributes
                if started := run.open[child.initiated_event_id].started:
                    started.resolve(child.workflow_execution)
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
        self._has_new_events = True

    def _cancel_soon(self) -> None:
        run = self.run
        run.cancel_requested = run.cancel_undelivered = True
        if self._postponer and run.postponing:
            self._postponer.give_up()

        def cancel() -> None:
            run.cancel_undelivered = run.continuing
            self._main.cancel()

        run.loop.call_soon(cancel)

    def _answer(self, query: WorkflowQuery) -> Payloads:
        run, name = self.run, query.query_type
        if handler := run.queries.get(name):
            if not run.middleware:
                return handler(query.query_args)
            with around(run.middleware, "handle_query", name, run.workflow_id, query.header):
                return handler(query.query_args)
        if name != "__stack_trace":
            raise QueryFailed(f"The workflow has no query {name}. It has: {', '.join(run.queries) or 'none'}.")
        answer = Payloads()
        locations = (waiting_location(task) for task in run.loop.unfinished())
        ANY.encode("\n".join(describe_location(location) for location in locations if location), answer.payloads.add())
        return answer
