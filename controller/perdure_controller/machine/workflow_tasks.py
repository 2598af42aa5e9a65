"""Scheduling, starting, failing and timing out a run's workflow task. Successful completion is in `completion.py`."""

from google.protobuf.message import Message
from temporalio.api.enums.v1 import SuggestContinueAsNewReason as Reason
from temporalio.api.enums.v1 import TimeoutType
from temporalio.api.enums.v1 import WorkflowTaskFailedCause as Cause
from temporalio.api.failure.v1 import Failure
from temporalio.api.history import v1 as events

from perdure_controller.machine import appliers, facts, history, retries
from perdure_controller.machine.facts import Event, Fact, TaskScheduled, TaskStarted
from perdure_controller.machine.record_format import WorkflowTask
from perdure_controller.machine.state import Run
from perdure_protocol import limits
from perdure_protocol.errors import NotFound
from perdure_protocol.names import session_of
from perdure_protocol.proto.roles_pb2 import TaskToken
from perdure_protocol.proto.worker_pb2 import Position
from perdure_protocol.util.units import SECOND

_STALLED_ATTEMPT = 3
_BASE_RETRY_DELAY = SECOND // 4
_MAX_RETRY_DELAY = 10 * SECOND

_SUGGESTED_EVENTS = 4096
_SUGGESTED_BYTES = 4 * limits.MIB


def add_external(run: Run, fact: Fact) -> int:
    """As `history.add`, for a fact from outside the workflow. Returns 0 if the fact is buffered."""
    task = run.task
    if task is not None and task.started_event_id:
        history.add_buffered(run, fact)
        return 0
    event_id = history.add(run, fact)
    if isinstance(fact, Event):
        fact.event.event_id = event_id
    if task is not None and task.transient_events:
        # The transient task had reserved the next event ids, so an ordinary task replaces it.
        schedule(run)
    return event_id


def receive(run: Run, attributes: Message) -> events.HistoryEvent:
    """Adds an event from outside the workflow. `ensure_scheduled` must follow, unless the workflow need not see it."""
    event = history.new_event(run, attributes)
    add_external(run, Event(event))
    appliers.apply_event(run, event)
    return event


def ensure_scheduled(run: Run) -> None:
    if run.task is None and not run.progress.first_task_at:
        schedule(run)


def notify(run: Run, attributes: Message) -> events.HistoryEvent:
    event = receive(run, attributes)
    ensure_scheduled(run)
    return event


def skip_start_delay(run: Run) -> None:
    """Ends the wait before the first task."""
    run.change()
    run.progress.first_task_at = 0
    ensure_scheduled(run)


def schedule(run: Run, attempt: int = 1, *, speculative: bool = False) -> WorkflowTask:
    """Retries and speculative tasks are transient, so that failures and rejected updates do not grow history."""
    sticky_queue, now = run.progress.sticky_queue, run.now
    run.task = task = WorkflowTask(run.next_event_id, attempt, now, now, sticky_queue)
    fact = TaskScheduled(now, run.task_queue, run.task_timeout, sticky_queue, attempt)
    if attempt > 1 or speculative:
        _add_transient(run, task, fact)
    else:
        history.add(run, fact)
    if attempt > _STALLED_ATTEMPT:
        task.backing_off = True
        doublings = min(attempt - _STALLED_ATTEMPT, 8)
        task.scheduled_at += min(_BASE_RETRY_DELAY * 2**doublings, _MAX_RETRY_DELAY)
    run.effects.workflow_task = True
    return task


def _add_transient(run: Run, task: WorkflowTask, fact: Fact) -> int:
    run.change()
    event_id = run.next_event_id + len(task.transient_events)
    task.transient_events.append(facts.render_one(fact, event_id, events.HistoryEvent()))
    return event_id


def is_waiting(run: Run) -> bool:
    task = run.task
    return task is not None and not (
        task.started_event_id or task.backing_off or run.paused or run.queued or run.held_back
    )


def keeps_failing(run: Run) -> bool:
    """Whether queries and updates should fail fast. Timeouts alone do not count, since a worker may have been lost."""
    return run.task is not None and run.task.attempt >= _STALLED_ATTEMPT and run.progress.HasField("task_failure")


def fill_position(run: Run, position: Position) -> None:
    size = _history_size(run)
    position.next_event_id = run.next_event_id
    position.time = run.now
    position.history_size_bytes = size
    if _is_long(run, size):
        position.suggest_continue_as_new = True


def _history_size(run: Run) -> int:
    # The open record is left out, but for the first event: measuring it would cost as much as encoding it.
    return run.history_bytes or run.start.ByteSize()


def _is_long(run: Run, size: int) -> bool:
    return run.next_event_id >= _SUGGESTED_EVENTS or size >= _SUGGESTED_BYTES


def start(
    run: Run,
    task: WorkflowTask,
    identity: str,
    worker_key: str,
    *,
    seen: Position | None = None,
    target_changed: bool = False,
) -> None:
    size = _history_size(run) if seen is None else seen.history_size_bytes
    fact = TaskStarted(run.now, task.scheduled_event_id, identity, size, 0, target_changed)
    if _is_long(run, size) if seen is None else seen.suggest_continue_as_new:
        fact.suggestion = (
            Reason.SUGGEST_CONTINUE_AS_NEW_REASON_HISTORY_SIZE_TOO_LARGE
            if size >= _SUGGESTED_BYTES
            else Reason.SUGGEST_CONTINUE_AS_NEW_REASON_TOO_MANY_HISTORY_EVENTS
        )
    task.started_event_id = _add_transient(run, task, fact) if task.transient_events else history.add(run, fact)
    task.started_at = run.now
    if worker_key:
        task.session = session_of(worker_key)
    run.effects.workflow_task = True


def from_token(run: Run, token: TaskToken) -> WorkflowTask:
    task = run.task
    named = (token.scheduled_event_id, token.attempt, token.started_at)
    if task is None or not task.started_event_id or (task.scheduled_event_id, task.attempt, task.started_at) != named:
        raise NotFound("Workflow task not found.")
    return task


def persist_transient(run: Run, task: WorkflowTask) -> None:
    for event in task.transient_events:
        history.append_copy(run, event)


def fail(run: Run, task: WorkflowTask, cause: Cause.ValueType, failure: Failure | None, identity: str = "") -> None:
    """Only a failure counts as an attempt: without one, the task was released or met unhandled events."""
    _end(run, task, failed_event(task, cause, failure, identity))
    if failure is not None:
        run.effects.summary |= not run.progress.HasField("task_failure")
        run.progress.task_failure.CopyFrom(retries.truncate_failure(failure))
    _schedule_again(run, task, counted=failure is not None)


def time_out(run: Run, task: WorkflowTask) -> None:
    started = bool(task.started_event_id)
    if started or not task.transient_events:
        kind = TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE if started else TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_START
        ending = events.WorkflowTaskTimedOutEventAttributes(
            scheduled_event_id=task.scheduled_event_id, started_event_id=task.started_event_id, timeout_type=kind
        )
        _end(run, task, ending)
        _schedule_again(run, task, counted=started)
    else:
        clear_sticky(run)


def force_fail(run: Run) -> None:
    """Ends a running task, and flushes the buffered events, before the run is closed from outside."""
    task = run.task
    if task is not None and task.started_event_id:
        _end(run, task, failed_event(task, Cause.WORKFLOW_TASK_FAILED_CAUSE_FORCE_CLOSE_COMMAND))
        history.flush(run)


def clear_sticky(run: Run) -> None:
    """Sends this and later tasks to any worker."""
    task = run.task
    if run.progress.sticky_queue or (task is not None and task.sticky_queue):
        run.change()
        run.progress.sticky_queue = ""
        if task is not None and not task.started_event_id:
            task.sticky_queue = ""
            run.effects.workflow_task = True
        for query in run.queries.values():
            query.offered = False


def offer_again(run: Run) -> None:
    """For a task that reached a worker of the wrong deployment version."""
    clear_sticky(run)
    run.effects.workflow_task = True
    for query in run.queries.values():
        query.offered = False


def deadline(run: Run, task: WorkflowTask) -> int:
    """0 if the task may wait for ever."""
    if task.started_event_id:
        return task.started_at + run.task_timeout
    if task.backing_off:
        return task.scheduled_at
    return task.scheduled_at + run.progress.sticky_timeout if task.sticky_queue else 0


def on_deadline(run: Run, task: WorkflowTask) -> None:
    if task.backing_off:
        run.change()
        task.backing_off = False
        run.effects.workflow_task = True
    else:
        time_out(run, task)


def failed_event(
    task: WorkflowTask, cause: Cause.ValueType, failure: Failure | None = None, identity: str = ""
) -> events.WorkflowTaskFailedEventAttributes:
    return events.WorkflowTaskFailedEventAttributes(
        scheduled_event_id=task.scheduled_event_id,
        started_event_id=task.started_event_id,
        cause=cause,
        failure=failure,
        identity=identity,
    )


def _end(run: Run, task: WorkflowTask, ending: Message) -> None:
    run.change()
    run.task = None
    run.pages = []
    if task.attempt == 1:
        persist_transient(run, task)
        history.append(run, ending)
    for update in run.admitted.values():
        update.sent = False


def _schedule_again(run: Run, task: WorkflowTask, *, counted: bool) -> None:
    # A sticky worker may only have had a stale cache, so its failure does not count.
    attempt = task.attempt + 1 if counted and not run.progress.sticky_queue else task.attempt
    clear_sticky(run)
    has_new_events = history.flush(run)
    schedule(run, 1 if has_new_events else attempt)
