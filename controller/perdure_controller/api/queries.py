"""Asking a workflow's code a question, and taking the worker's answer."""

import asyncio

from temporalio.api.enums.v1 import QueryResultType
from temporalio.api.errordetails.v1 import QueryFailedFailure
from temporalio.api.query.v1 import WorkflowQueryResult
from temporalio.api.workflowservice import v1 as api

from perdure_controller.api.context import Context
from perdure_controller.host.residents import Resident
from perdure_controller.machine import queries, workflow_tasks
from perdure_controller.machine.state import Query, Run
from perdure_protocol.clock import SECOND
from perdure_protocol.endpoint import time_left
from perdure_protocol.errors import DeadlineExceeded, InvalidArgument, Unavailable
from perdure_protocol.protos import read_token
from perdure_protocol.validation import check_name, check_size

_LONGEST_SECONDS = 70
_STICKY_SECONDS = 5


async def query(context: Context, request: api.QueryWorkflowRequest) -> api.QueryWorkflowResponse:
    check_name("query_type", request.query.query_type)
    check_size("The query", request.query)
    runs, target, id = context.runs, request.execution, context.new_id()
    resident = await runs.find(request.namespace, target.workflow_id, target.run_id)
    if rejected := queries.rejection(resident.run, request.query_reject_condition):
        await runs.confirm(resident.workflow)
        return api.QueryWorkflowResponse(query_rejected=rejected)
    patience = int(time_left(_LONGEST_SECONDS) * SECOND)
    try:
        asked = await runs.commit(resident, lambda run: queries.ask(run, id, request.query, patience))
        result = await _await_result(context, resident, asked)
    finally:
        resident.run.queries.pop(id, None)
    # The answer may have come with commands, and shows what they did.
    await runs.settle(resident.workflow)
    if result.result_type != QueryResultType.QUERY_RESULT_TYPE_ANSWERED:
        detail = QueryFailedFailure(failure=result.failure if result.HasField("failure") else None)
        raise InvalidArgument(result.error_message or result.failure.message, detail)
    return api.QueryWorkflowResponse(query_result=result.answer)


async def answer(
    context: Context, request: api.RespondQueryTaskCompletedRequest
) -> api.RespondQueryTaskCompletedResponse:
    token = read_token(request.task_token)
    result = WorkflowQueryResult(
        result_type=request.completed_type,
        answer=request.query_result,
        error_message=request.error_message,
        failure=request.failure if request.HasField("failure") else None,
    )
    await context.runs.update(
        token.namespace, token.workflow_id, token.run_id, lambda run: queries.answer(run, token.query_id, result)
    )
    return api.RespondQueryTaskCompletedResponse()


async def _await_result(context: Context, resident: Resident, asked: Query) -> WorkflowQueryResult:
    runs, loop = context.runs, asyncio.get_running_loop()
    ends = loop.time() + time_left(_LONGEST_SECONDS)

    def decided(now: Resident) -> bool:
        return asked.result is not None or bool(queries.why_unanswerable(now.run))

    def try_any_worker(run: Run) -> None:
        if run.task is None:
            workflow_tasks.unstick(run)
            asked.offered = False

    while asked.result is None:
        if not resident.is_current_copy:
            raise Unavailable("The workflow was reloaded while the query waited.")
        queries.check_can_answer(resident.run)
        if (left := ends - loop.time()) <= 0:
            raise DeadlineExceeded(
                f"No worker on task queue {resident.run.options.task_queue.name} answered the query."
            )
        in_time = await runs.wait(resident.workflow, resident.run.run_id, decided, min(left, _STICKY_SECONDS))
        if not in_time and resident.is_current_copy:
            runs.apply(resident, try_any_worker)
    return asked.result
