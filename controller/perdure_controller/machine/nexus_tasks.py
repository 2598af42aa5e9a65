"""A Nexus task as its handler receives it, and what the handler's answers and callbacks do to the operation."""

from temporalio.api.common.v1 import Link, Payload
from temporalio.api.enums.v1 import EventType
from temporalio.api.failure.v1 import Failure
from temporalio.api.nexus import v1 as nexus
from temporalio.api.workflowservice import v1 as api

from perdure_controller.machine import history_limits, nexus_failures, nexus_operations
from perdure_controller.machine.state import OperationState, Run
from perdure_protocol import callback_tokens, links, standalone
from perdure_protocol.conversions import convert, duration_ns, timestamp
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.nexus_pb2 import CallbackToken, CompleteNexusOperationRequest
from perdure_protocol.proto.roles_pb2 import TaskToken
from perdure_protocol.validation import check_size, trim_causes

_MAX_OPERATION_TOKEN_LENGTH = 4096
NULL = Payload(metadata={"encoding": b"binary/null"})


def poll_response(run: Run, operation: OperationState, callback_key: bytes) -> api.PollNexusTaskQueueResponse:
    options, progress = operation.options, operation.progress
    request = nexus.Request(endpoint=options.endpoint, header=options.nexus_header, scheduled_time=timestamp(run.now))
    request.capabilities.temporal_failure_responses = True
    request.header["request-timeout"] = _milliseconds(nexus_operations.deadline(operation) - run.now)
    if operation.started:
        token = operation.token
        cancel = convert(options, nexus.CancelOperationRequest, operation_token=token, operation_id=token)
        request.cancel_operation.CopyFrom(cancel)
    else:
        request.start_operation.CopyFrom(_start_request(run, operation, callback_key))
        if time_left := _time_to_close(run, operation):
            request.header["operation-timeout"] = _milliseconds(time_left)
    task_token = TaskToken(
        namespace=run.namespace,
        workflow_id=run.workflow_id,
        run_id=run.run_id,
        scheduled_event_id=operation.id,
        attempt=progress.attempt,
        started_at=progress.started_at,
        worker_namespace=progress.namespace,
    )
    return api.PollNexusTaskQueueResponse(task_token=task_token.SerializeToString(), request=request)


def link_to(run: Run, scheduled_event_id: int) -> Link:
    if run.is_standalone:
        id = standalone.OPERATION.id_of(run.workflow_id)
        return Link(nexus_operation=Link.NexusOperation(namespace=run.namespace, operation_id=id, run_id=run.run_id))
    scheduled = EventType.EVENT_TYPE_NEXUS_OPERATION_SCHEDULED
    return links.event_link(run.namespace, run.workflow_id, run.run_id, scheduled, scheduled_event_id)


def record_response(run: Run, operation: OperationState, response: nexus.Response) -> None:
    if response.WhichOneof("variant") != ("cancel_operation" if operation.started else "start_operation"):
        raise InvalidArgument("The response is not of the same kind as the Nexus task.")
    if operation.started:
        nexus_operations.answer_cancel(run, operation, None)
        return
    answer = response.start_operation
    match answer.WhichOneof("variant"):
        case "sync_success":
            if _accept(run, operation, answer.sync_success.payload):
                result = answer.sync_success
                nexus_operations.complete(run, operation, result.payload, links.from_urls(result.links))
        case "async_success":
            token = answer.async_success.operation_token or answer.async_success.operation_id
            if 0 < len(token) <= _MAX_OPERATION_TOKEN_LENGTH:
                nexus_operations.record_started(run, operation, token, links.from_urls(answer.async_success.links))
            else:
                _refuse(run, operation, f"An operation token must have 1 to {_MAX_OPERATION_TOKEN_LENGTH} characters.")
        case "failure" | "operation_error" as variant:
            is_old_form = variant == "operation_error"
            failure = nexus_failures.from_operation_error(answer.operation_error) if is_old_form else answer.failure
            if _accept(run, operation, failure):
                nexus_operations.fail(run, operation, failure)
        case _:
            raise InvalidArgument("The response to a Nexus task is empty.")


def record_handler_error(run: Run, operation: OperationState, request: api.RespondNexusTaskFailedRequest) -> None:
    failure = request.failure if request.HasField("failure") else nexus_failures.from_handler_error(request.error)
    trim_causes(failure)
    # A failure that is retried is shortened, and adds nothing to the history.
    if nexus_failures.is_retryable(failure) or _accept(run, operation, failure):
        nexus_operations.fail_task(run, operation, failure)


def record_completion(run: Run, completion: CompleteNexusOperationRequest) -> None:
    """Ignores a duplicate, and a completion that the run no longer waits for. The token has been verified."""
    operation = run.operations.get(completion.token.scheduled_event_id)
    if operation is None or operation.options.request_id != completion.token.request_id:
        return
    size = completion.ByteSize()
    history_limits.check_result(run, size)
    history_limits.count_event(run, size)
    if not operation.started:
        # A quick workflow can finish before its handler's answer arrives.
        operation_token = completion.operation_token[:_MAX_OPERATION_TOKEN_LENGTH]
        nexus_operations.add_started_event(run, operation, operation_token, [Link(workflow_event=completion.sender)])
    if completion.HasField("failure"):
        nexus_operations.fail(run, operation, completion.failure)
    else:
        nexus_operations.complete(run, operation, completion.result)


def _start_request(run: Run, operation: OperationState, callback_key: bytes) -> nexus.StartOperationRequest:
    options = operation.options
    token = CallbackToken(
        namespace=run.namespace,
        workflow_id=run.workflow_id,
        scheduled_event_id=operation.id,
        request_id=options.request_id,
        handler_namespace=operation.progress.namespace,
    )
    return convert(
        options,
        nexus.StartOperationRequest,
        payload=options.input if options.HasField("input") else NULL,
        callback=callback_tokens.CALLBACK_URL,
        callback_header=callback_tokens.signed_header(token, callback_key),
        links=[links.to_url(link_to(run, operation.id))],
    )


def _time_to_close(run: Run, operation: OperationState) -> int:
    """0 if there is no limit."""
    options = operation.options
    if whole := duration_ns(options.schedule_to_close_timeout):
        whole -= run.now - operation.progress.first_scheduled_at
    return min(filter(None, (whole, duration_ns(options.start_to_close_timeout))), default=0)


def _milliseconds(nanoseconds: int) -> str:
    return f"{max(nanoseconds // 1_000_000, 1)}ms"


def _accept(run: Run, operation: OperationState, answer: Payload | Failure) -> bool:
    """An answer past the size limit is not retried, since another attempt would send it again."""
    if isinstance(answer, Failure):
        trim_causes(answer)
    try:
        size = check_size("The handler's answer", answer)
    except InvalidArgument as error:
        _refuse(run, operation, error.message)
        return False
    history_limits.check_result(run, size)
    history_limits.count_event(run, size)
    return True


def _refuse(run: Run, operation: OperationState, message: str) -> None:
    nexus_operations.fail_task(run, operation, nexus_failures.handler_error("BAD_REQUEST", message))
