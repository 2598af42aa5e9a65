"""The ways that a run ends, and the run that follows it by continue-as-new, retry or cron."""

from temporalio.api.command import v1 as commands
from temporalio.api.common.v1 import Payloads
from temporalio.api.enums.v1 import ContinueAsNewInitiator as Initiator
from temporalio.api.enums.v1 import RetryState, TimeoutType
from temporalio.api.failure.v1 import Failure, TimeoutFailureInfo
from temporalio.api.history import v1 as events
from temporalio.api.workflowservice.v1 import TerminateWorkflowExecutionRequest

from perdure_controller.machine import (
    callbacks,
    history,
    permits,
    retries,
    standalone_close,
    streams,
    versioning,
    warnings,
    workflow_start,
    workflow_tasks,
)
from perdure_controller.machine.cron import next_cron_time
from perdure_controller.machine.state import Run
from perdure_protocol.conversions import convert, duration_ns, nanos

Options = events.WorkflowExecutionStartedEventAttributes

# Start options that apply to one run only, so its successor does not copy them.
_NOT_INHERITED = (
    "completion_callbacks",
    "continued_failure",
    "first_workflow_task_backoff",
    "inherited_pinned_version",
    "versioning_override",
)


def complete(run: Run, result: Payloads | None, completed_id: int) -> events.HistoryEvent:
    successor_id = ""
    if run.options.cron_schedule and not run.cancel_requested:
        options = _inherited_options(run)
        options.last_completion_result.CopyFrom(result or Payloads())
        successor_id = _start_cron_successor(run, options)
    completed = events.WorkflowExecutionCompletedEventAttributes(
        workflow_task_completed_event_id=completed_id, new_execution_run_id=successor_id
    )
    event = history.append(run, completed)
    if result is not None:
        event.workflow_execution_completed_event_attributes.result.CopyFrom(result)
    return event


def fail(run: Run, failure: Failure, completed_id: int) -> events.HistoryEvent:
    state, successor_id = _retry(run, failure)
    failed = events.WorkflowExecutionFailedEventAttributes(
        failure=failure,
        retry_state=state,
        workflow_task_completed_event_id=completed_id,
        new_execution_run_id=successor_id,
    )
    return history.append(run, failed)


def time_out(run: Run) -> None:
    workflow_tasks.force_fail(run)
    state, successor_id = RetryState.RETRY_STATE_TIMEOUT, ""
    time_left = _time_left(run)
    if time_left is None or time_left > 0:
        info = TimeoutFailureInfo(timeout_type=TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE)
        state, successor_id = _retry(
            run, Failure(message="workflow timeout", source="Server", timeout_failure_info=info)
        )
    timed_out = events.WorkflowExecutionTimedOutEventAttributes(retry_state=state, new_execution_run_id=successor_id)
    history.append(run, timed_out)


def terminate(run: Run, request: TerminateWorkflowExecutionRequest) -> None:
    run.check_open()
    if run.is_standalone:
        standalone_close.keep_last_state(run)
    workflow_tasks.force_fail(run)
    history.append(run, convert(request, events.WorkflowExecutionTerminatedEventAttributes)).links.extend(request.links)


def mark_for_purge(run: Run, *, recursive: bool) -> None:
    if run.close is None:
        request = TerminateWorkflowExecutionRequest(reason="Delete workflow execution", identity="history-service")
        terminate(run, request)
    run.change()
    run.progress.purge.recursive |= recursive


def continue_as_new(
    run: Run, command: commands.ContinueAsNewWorkflowExecutionCommandAttributes, completed_id: int
) -> events.HistoryEvent:
    options = _inherited_options(run)
    # These options come only from the command. The others are inherited, unless the command replaces them.
    for name in ("input", "header", "memo", "search_attributes", "retry_policy", "cron_schedule"):
        options.ClearField(name)
    for field, value in convert(command, Options).ListFields():
        if field.message_type and value.ByteSize():
            getattr(options, field.name).CopyFrom(value)
    options.task_queue.name = command.task_queue.name or run.options.task_queue.name
    options.cron_schedule = command.cron_schedule
    options.initiator = Initiator.CONTINUE_AS_NEW_INITIATOR_WORKFLOW
    versioning.inherit_pinned_version(run, options, command.initial_versioning_behavior)
    successor_id = _start_successor(run, options, duration_ns(command.backoff_start_interval))
    if run.effects.successor and command.initial_versioning_behavior:
        info = run.effects.successor.progress.versioning
        info.continue_as_new_initial_versioning_behavior = command.initial_versioning_behavior
    continued = convert(
        options,
        events.WorkflowExecutionContinuedAsNewEventAttributes,
        new_execution_run_id=successor_id,
        workflow_task_completed_event_id=completed_id,
        backoff_start_interval=command.backoff_start_interval,
        initial_versioning_behavior=command.initial_versioning_behavior,
    )
    return history.append(run, continued)


def _retry(run: Run, failure: Failure) -> tuple[RetryState.ValueType, str]:
    if run.cancel_requested:
        return RetryState.RETRY_STATE_CANCEL_REQUESTED, ""
    decision = retries.RetryDecision(RetryState.RETRY_STATE_RETRY_POLICY_NOT_SET)
    if run.options.HasField("retry_policy"):
        decision = retries.decide(run.options.retry_policy, run.options.attempt, failure, _time_left(run))
    if not (decision.will_retry or run.options.cron_schedule):
        return decision.state, ""
    options = _inherited_options(run)
    options.continued_failure.CopyFrom(failure)
    if not decision.will_retry:
        return decision.state, _start_cron_successor(run, options)
    options.attempt = run.options.attempt + 1
    options.initiator = Initiator.CONTINUE_AS_NEW_INITIATOR_RETRY
    if run.options.HasField("inherited_pinned_version"):
        versioning.inherit_pinned_version(run, options)
    return decision.state, _start_successor(run, options, decision.delay)


def _time_left(run: Run) -> int | None:
    ends_at = nanos(run.options.workflow_execution_expiration_time)
    return ends_at - run.now if ends_at else None


def _inherited_options(run: Run) -> Options:
    options = convert(
        run.options, Options, attempt=1, continued_execution_run_id=run.run_id, **dict.fromkeys(_NOT_INHERITED)
    )
    options.eager_execution_accepted = False
    if run.progress.versioning.HasField("versioning_override"):
        options.versioning_override.CopyFrom(run.progress.versioning.versioning_override)
    if run.priority.ByteSize():
        options.priority.CopyFrom(run.priority)
    return options


def _start_cron_successor(run: Run, options: Options) -> str:
    options.initiator = Initiator.CONTINUE_AS_NEW_INITIATOR_CRON_SCHEDULE
    return _start_successor(run, options, next_cron_time(options.cron_schedule, run.now) - run.now)


def _start_successor(run: Run, options: Options, delay: int) -> str:
    # Derived from this run's random id, so that the state machine needs no randomness.
    successor = workflow_start.new_successor(run, workflow_start.new_run_id(run.now, run.run_id))
    if options.initiator != Initiator.CONTINUE_AS_NEW_INITIATOR_CRON_SCHEDULE:
        options.completion_callbacks.extend(run.callbacks.get(callbacks.WORKFLOW, ()))
    workflow_start.begin(successor, options, delay)
    if run.paused:
        history.append(successor, events.WorkflowExecutionPausedEventAttributes()).worker_may_ignore = True
    if options.initiator == Initiator.CONTINUE_AS_NEW_INITIATOR_RETRY:
        streams.mark_workflow_retry(successor, run)
    permits.inherit(successor, run)
    warnings.inherit(successor, run)
    workflow_tasks.ensure_scheduled(successor)
    run.effects.successor = successor
    return successor.run_id
