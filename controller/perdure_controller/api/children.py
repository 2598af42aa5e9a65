"""The calls between History hosts that tell a parent that its child has closed."""

import contextlib

from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import children, outbox
from perdure_controller.machine.appliers import successor_id
from perdure_controller.machine.state import Run
from perdure_controller.shard.cached_run import CachedRun
from perdure_protocol.errors import NotFound
from perdure_protocol.proto import roles_pb2 as roles


async def report_closed(
    context: HandlerContext, request: roles.ReportChildClosedRequest
) -> roles.ReportChildClosedResponse:
    """The report goes to the parent's current run, which after a reset is not the one that started the child."""
    parent = request.parent
    with contextlib.suppress(NotFound):
        await context.runs.update(
            parent.namespace, parent.execution.workflow_id, "", lambda run: children.record_closed(run, request)
        )
    return roles.ReportChildClosedResponse()


async def verify_completion(
    context: HandlerContext, request: roles.VerifyChildCompletionRequest
) -> roles.VerifyChildCompletionResponse:
    def answer(run: Run) -> roles.VerifyChildCompletionResponse:
        return roles.VerifyChildCompletionResponse(report=outbox.close_report(run, run.close) if run.close else None)

    return await context.runs.commit(await _last_of_chain(context, request), answer)


async def _last_of_chain(context: HandlerContext, request: roles.VerifyChildCompletionRequest) -> CachedRun:
    with contextlib.suppress(NotFound):
        return await context.runs.find(request.namespace, request.workflow_id, "", request.first_run_id)
    # Another chain has reused the workflow id, so follow this one from its first run.
    run_id = request.first_run_id
    while run_id:
        cached = await context.runs.find(request.namespace, request.workflow_id, run_id)
        run = cached.run
        run_id = run.progress.reset_run_id or (successor_id(run.close) if run.close else "")
    return cached
