"""The Nexus operations that a run calls: scheduled, started, asked to cancel and ended.

An operation has one task at a time: the request to start it, and later perhaps the request to cancel it. Each attempt
is routed through the endpoint afresh. As with activities, attempts add no events.
"""

import heapq
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message
from temporalio.api.command.v1 import ScheduleNexusOperationCommandAttributes
from temporalio.api.common.v1 import Link, Payload, RetryPolicy
from temporalio.api.enums.v1 import TimeoutType
from temporalio.api.failure.v1 import Failure, NexusOperationFailureInfo, TimeoutFailureInfo
from temporalio.api.history import v1 as events

from perdure_controller.machine import (
    appliers,
    history,
    nexus_failures,
    retries,
    standalone_close,
    workflow_start,
    workflow_tasks,
)
from perdure_controller.machine.facts import Event
from perdure_controller.machine.record_format import OperationProgress
from perdure_controller.machine.state import OperationState, Run
from perdure_protocol import limits
from perdure_protocol.conversions import convert, duration, duration_ns, nanos, serialize
from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.policy_rules import operation_name
from perdure_protocol.proto.roles_pb2 import TaskToken
from perdure_protocol.util.units import SECOND
from perdure_protocol.validation import check_name

# How long a handler has to answer one request.
_REQUEST_TIMEOUT = 10 * SECOND
# A task that no worker takes is routed again, less and less often, since its endpoint may have changed.
_MIN_REROUTE_DELAY = 10 * SECOND
_MAX_REROUTE_DELAY = 3600 * SECOND
_RETRY_POLICY = RetryPolicy()
retries.fill_defaults(_RETRY_POLICY)


def check(command: ScheduleNexusOperationCommandAttributes) -> None:
    check_name("service", command.service)
    check_name("operation", command.operation)
    if sum(len(name) + len(value) for name, value in command.nexus_header.items()) > limits.NEXUS_HEADER_BYTES:
        raise InvalidArgument(f"A Nexus operation's headers must fit in {limits.NEXUS_HEADER_BYTES} bytes.")


def schedule(run: Run, command: ScheduleNexusOperationCommandAttributes, completed_id: int) -> events.HistoryEvent:
    endpoint = run.endpoints.find(command.endpoint)
    options = convert(
        command,
        events.NexusOperationScheduledEventAttributes,
        nexus_header={name.lower(): value for name, value in sorted(command.nexus_header.items())},
        endpoint_id=endpoint.id if endpoint else "",
        request_id=new_request_id(run, run.next_event_id),
        workflow_task_completed_event_id=completed_id,
    )
    if run.run_timeout and not 0 < duration_ns(options.schedule_to_close_timeout) <= run.run_timeout:
        options.schedule_to_close_timeout.CopyFrom(duration(run.run_timeout))
    event = history.append(run, options)
    _offer_next_task(run, run.operations[event.event_id])
    return event


def new_request_id(run: Run, scheduled_event_id: int) -> str:
    """The handler starts its workflow under this id, so that a repeated request starts no second one."""
    return workflow_start.new_run_id(run.now, f"{run.run_id}/{scheduled_event_id}")


def request_cancel(run: Run, scheduled_event_id: int, completed_id: int) -> events.HistoryEvent:
    """An operation that has not started is still started first, since a handler may be at work on it."""
    requested = events.NexusOperationCancelRequestedEventAttributes(
        scheduled_event_id=scheduled_event_id, workflow_task_completed_event_id=completed_id
    )
    event = history.append(run, requested)
    operation = run.operations.get(scheduled_event_id)
    if operation and operation.started:
        operation.progress.scheduled_at = run.now
        _offer_next_task(run, operation)
    return event


def resume(run: Run) -> None:
    """For a run whose operations come from copied events. Their tasks are routed when their deadlines fire."""
    for operation in run.operations.values():
        _changed(run, operation)


# Tasks


def is_waiting(run: Run, operation: OperationState) -> bool:
    progress = operation.progress
    is_held = run.paused or run.queued or run.held_back
    return bool(progress.task_queue) and not (progress.started_at or is_held) and operation.id in run.operations


def route(run: Run, operation: OperationState) -> None:
    """Sends the task to where its endpoint now leads, if that namespace allows the call."""
    options, progress = operation.options, operation.progress
    endpoint = run.endpoints.find(options.endpoint)
    if endpoint is None:
        # This is retried, so that an endpoint can be deleted and made again without failing its operations.
        message = f"The Nexus endpoint {options.endpoint} does not exist."
        fail_task(run, operation, nexus_failures.handler_error("UNAVAILABLE", message))
        return
    target, name = endpoint.spec.target.worker, operation_name(options)
    if not run.endpoints.allows(run.namespace, target.namespace, name):
        message = f"No WorkflowAccessPolicy behind the endpoint {options.endpoint} lets {run.namespace} call {name}."
        fail_task(run, operation, nexus_failures.handler_error("UNAUTHORIZED", message))
        return
    if refusal := nexus_failures.for_reference(options.input):
        fail_task(run, operation, refusal)
        return
    progress.namespace, progress.task_queue, progress.routed_at = target.namespace, target.task_queue, run.now
    _changed(run, operation)


def start_task(run: Run, operation: OperationState) -> None:
    operation.progress.started_at = run.now
    _changed(run, operation)


def release_task(run: Run, operation: OperationState) -> None:
    """Undoes a start, without counting an attempt."""
    # A token holds its start time, so the next start must be later.
    run.now += 1
    operation.progress.started_at = 0
    _changed(run, operation)


def from_token(run: Run, token: TaskToken) -> OperationState:
    operation = run.operations.get(token.scheduled_event_id)
    if operation and token.started_at and run.now < deadline(operation):
        progress = operation.progress
        if (progress.attempt, progress.started_at) == (token.attempt, token.started_at):
            return operation
    raise NotFound("Nexus task not found or already expired.")


def fail_task(run: Run, operation: OperationState, failure: Failure) -> None:
    progress = operation.progress
    if nexus_failures.is_retryable(failure):
        delay = retries.backoff(_RETRY_POLICY, progress.attempt)
        operation.progress = OperationProgress(progress.first_scheduled_at, run.now + delay, progress.attempt + 1)
        operation.progress.last_failure = serialize(retries.truncate_failure(failure))
        operation.progress.failed_at = run.now
        _changed(run, operation)
    elif operation.started:
        answer_cancel(run, operation, failure)
    else:
        fail(run, operation, failure)


def record_started(run: Run, operation: OperationState, token: str, links: Iterable[Link]) -> None:
    """The handler has answered that the outcome will come by callback."""
    add_started_event(run, operation, token, links)
    _end_task(run, operation)
    _offer_next_task(run, operation)


def add_started_event(run: Run, operation: OperationState, token: str, links: Iterable[Link]) -> None:
    started = _event_of(operation, events.NexusOperationStartedEventAttributes)
    # Older SDKs read the deprecated `operation_id`.
    started.operation_token = started.operation_id = token
    _notify(run, started, links)


def answer_cancel(run: Run, operation: OperationState, failure: Failure | None) -> None:
    """The handler has taken or refused the request to cancel. The operation stays open either way."""
    assert operation.cancel_requested
    ids = {"scheduled_event_id": operation.id, "requested_event_id": operation.cancel_requested.event_id}
    answer: Message = events.NexusOperationCancelRequestCompletedEventAttributes(**ids)
    if failure is not None:
        answer = events.NexusOperationCancelRequestFailedEventAttributes(failure=failure, **ids)
    _notify(run, answer).worker_may_ignore = True
    _end_task(run, operation)
    _changed(run, operation)


# Outcomes


def complete(run: Run, operation: OperationState, result: Payload | None, links: Iterable[Link] = ()) -> None:
    if result is not None and (refusal := nexus_failures.for_reference(result)):
        fail(run, operation, refusal)
        return
    completed = _event_of(operation, events.NexusOperationCompletedEventAttributes)
    if result is not None and result.ByteSize():
        completed.result.CopyFrom(result)
    _notify(run, completed, links)


def fail(run: Run, operation: OperationState, cause: Failure) -> None:
    is_canceled = cause.HasField("canceled_failure_info")
    kind = events.NexusOperationCanceledEventAttributes if is_canceled else events.NexusOperationFailedEventAttributes
    _end_unsuccessfully(run, operation, kind, cause)


# Deadlines


def deadline(operation: OperationState) -> int:
    """0 if the operation may wait for ever."""
    return min(filter(None, (_timeout(operation)[0], _task_deadline(operation))), default=0)


def arm(run: Run, operation: OperationState) -> None:
    due = deadline(operation)
    if due and not 0 < operation.armed <= due:
        operation.armed = due
        heapq.heappush(run.deadlines, (due, operation.id))


def on_alarm(run: Run, operation: OperationState, when: int) -> None:
    """The entry in `Run.deadlines` may be out of date."""
    if operation.armed != when:
        return
    operation.armed = 0
    times_out_at, timeout_type = _timeout(operation)
    if 0 < times_out_at <= when:
        info = TimeoutFailureInfo(timeout_type=timeout_type)
        cause = Failure(message="operation timed out", timeout_failure_info=info)
        _end_unsuccessfully(run, operation, events.NexusOperationTimedOutEventAttributes, cause)
    elif not 0 < _task_deadline(operation) <= when:
        arm(run, operation)
    elif operation.progress.started_at:
        failure = nexus_failures.handler_error("UPSTREAM_TIMEOUT", "The handler did not answer in time.")
        fail_task(run, operation, failure)
    else:
        route(run, operation)


def _timeout(operation: OperationState) -> tuple[int, TimeoutType.ValueType]:
    options, scheduled_at = operation.options, operation.progress.first_scheduled_at
    timeouts = [(scheduled_at, options.schedule_to_close_timeout, TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_CLOSE)]
    if operation.started:
        # A reset restarts the timeouts, though it copies the event with its time.
        started_at = max(nanos(operation.started.event_time), scheduled_at)
        timeouts.append((started_at, options.start_to_close_timeout, TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE))
    else:
        timeouts.append((scheduled_at, options.schedule_to_start_timeout, TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_START))
    due = [(since + duration_ns(length), kind) for since, length, kind in timeouts if duration_ns(length)]
    return min(due, default=(0, TimeoutType.TIMEOUT_TYPE_UNSPECIFIED))


def _task_deadline(operation: OperationState) -> int:
    progress = operation.progress
    if not operation.has_task:
        return 0
    if progress.started_at:
        return progress.started_at + _REQUEST_TIMEOUT
    if not progress.task_queue:
        return progress.scheduled_at
    waited = progress.routed_at - progress.scheduled_at
    return progress.routed_at + min(max(waited, _MIN_REROUTE_DELAY), _MAX_REROUTE_DELAY)


def _offer_next_task(run: Run, operation: OperationState) -> None:
    if operation.has_task:
        route(run, operation)
    else:
        _changed(run, operation)


def _end_task(run: Run, operation: OperationState) -> None:
    operation.progress = OperationProgress(operation.progress.first_scheduled_at, run.now)


def _changed(run: Run, operation: OperationState) -> None:
    run.change_operation(operation)
    arm(run, operation)


def _end_unsuccessfully(run: Run, operation: OperationState, kind: type[Message], cause: Failure) -> None:
    info = convert(operation.options, NexusOperationFailureInfo, scheduled_event_id=operation.id)
    info.operation_token = info.operation_id = operation.token
    ending = _event_of(operation, kind)
    ending.failure.CopyFrom(Failure(nexus_operation_execution_failure_info=info, cause=cause))
    ending.failure.message = "nexus operation completed unsuccessfully"
    _notify(run, ending)


def _event_of(operation: OperationState, kind: type[Any]) -> Any:
    return kind(scheduled_event_id=operation.id, request_id=operation.options.request_id)


def _notify(run: Run, attributes: Message, links: Iterable[Link] = ()) -> events.HistoryEvent:
    """As `workflow_tasks.notify`, but the event has its links by the time that it is applied."""
    event = history.new_event(run, attributes)
    event.links.extend(links)
    if run.is_standalone:
        standalone_close.keep_last_state(run)
    workflow_tasks.add_external(run, Event(event))
    appliers.apply_event(run, event)
    if not run.is_standalone:
        workflow_tasks.ensure_scheduled(run)
    elif not run.operations:
        standalone_close.close_with_operation(run, attributes)
    return event
