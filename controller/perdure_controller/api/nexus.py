"""Nexus calls: Matching starts a task, its handler answers, and the run that backs the operation completes it."""

import logging
from collections.abc import Callable
from functools import partial

from temporalio.api.workflowservice import v1 as api

from perdure_controller.api import children
from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import callbacks, nexus_messages, nexus_operations, nexus_tasks, transfer
from perdure_controller.machine.state import OperationState, Run
from perdure_protocol import callback_tokens
from perdure_protocol.calls import nexus as nexus_calls
from perdure_protocol.conversions import read_token
from perdure_protocol.errors import NotFound, PermissionDenied
from perdure_protocol.proto import nexus_pb2 as nexus
from perdure_protocol.proto.roles_pb2 import StartTaskRequest
from perdure_protocol.util.logs import log_fields

log = logging.getLogger(__name__)


async def start_task(context: HandlerContext, request: StartTaskRequest) -> api.PollNexusTaskQueueResponse:
    offer, partition = request.task, request.partition
    callback_key = await context.endpoints.callback_key()

    def is_offered_here(run: Run, operation: OperationState) -> bool:
        is_here = transfer.nexus_queue(operation) == transfer.QueueKey.of(partition)
        return is_here and operation.progress.attempt == offer.attempt and nexus_operations.is_waiting(run, operation)

    def begin(run: Run) -> api.PollNexusTaskQueueResponse:
        operation = run.operations.get(offer.scheduled_event_id)
        if operation and is_offered_here(run, operation):
            # The endpoint or a policy may have changed while the task waited.
            nexus_operations.route(run, operation)
            if is_offered_here(run, operation):
                nexus_operations.start_task(run, operation)
                return nexus_tasks.poll_response(run, operation, callback_key)
        raise NotFound("Nexus task not found.")

    return await context.runs.update(offer.namespace or partition.namespace, offer.workflow_id, offer.run_id, begin)


async def complete_task(
    context: HandlerContext, request: api.RespondNexusTaskCompletedRequest
) -> api.RespondNexusTaskCompletedResponse:
    await _answer(context, request.task_token, partial(nexus_tasks.record_response, response=request.response))
    return api.RespondNexusTaskCompletedResponse()


async def fail_task(
    context: HandlerContext, request: api.RespondNexusTaskFailedRequest
) -> api.RespondNexusTaskFailedResponse:
    await _answer(context, request.task_token, partial(nexus_tasks.record_handler_error, request=request))
    return api.RespondNexusTaskFailedResponse()


async def _answer(context: HandlerContext, task_token: bytes, record: Callable[[Run, OperationState], None]) -> None:
    token = read_token(task_token)
    await context.runs.update(
        token.namespace,
        token.workflow_id,
        token.run_id,
        lambda run: record(run, nexus_operations.from_token(run, token)),
    )


async def complete_operation(
    context: HandlerContext, request: nexus.CompleteNexusOperationRequest
) -> nexus.CompleteNexusOperationResponse:
    """The completion goes to the caller's current run, which after a reset is not the one that called."""
    token, sender = request.token, request.sender
    is_genuine = callback_tokens.is_genuine(token, await context.endpoints.callback_key())
    if not is_genuine or sender.namespace != token.handler_namespace:
        log.warning(
            "Dropped a completion callback that was not issued to namespace %r",
            sender.namespace,
            extra=log_fields(sender.workflow_id, sender.run_id),
        )
        raise PermissionDenied("The callback is not one that this server issued to the sender's namespace.")
    await context.runs.update(
        token.namespace, token.workflow_id, "", lambda run: nexus_tasks.record_completion(run, request)
    )
    return nexus.CompleteNexusOperationResponse()


async def repeat_callback(
    context: HandlerContext, request: nexus.RepeatCallbackRequest
) -> nexus.RepeatCallbackResponse:
    """The reply says nothing of the workflow: an outcome goes only where one of its callbacks leads."""
    cached = await children.last_of_chain(context, request.namespace, request.workflow_id, request.run_id)

    def completions(run: Run) -> list[nexus.CompleteNexusOperationRequest]:
        if run.close is None:
            return []
        due = (nexus_messages.completion(run, run.close, *each) for each in callbacks.due(run, run.close))
        return [each for each in due if each.token.request_id == request.request_id]

    for completion in await context.runs.commit(cached, completions):
        caller = context.routes.history(completion.token.namespace, completion.token.workflow_id)
        await caller.call(nexus_calls.COMPLETE_OPERATION, completion)
    return nexus.RepeatCallbackResponse()
