"""How a child's end reaches its parent."""

import contextlib

from perdure_controller.api.context import Context
from perdure_controller.host.residents import Resident
from perdure_controller.machine import children, outbox
from perdure_controller.machine.applying import successor_id
from perdure_controller.machine.state import Run
from perdure_protocol.errors import NotFound
from perdure_protocol.proto import roles_pb2 as roles


async def child_closed(context: Context, request: roles.ReportChildClosedRequest) -> roles.ReportChildClosedResponse:
    """It goes to the current run, which after a reset is not the one that started the child."""
    parent = request.parent
    with contextlib.suppress(NotFound):
        await context.runs.update(
            parent.namespace, parent.execution.workflow_id, "", lambda run: children.record_closed(run, request)
        )
    return roles.ReportChildClosedResponse()


async def ask_after_child(context: Context, request: roles.AskAfterChildRequest) -> roles.AskAfterChildResponse:
    def answer(run: Run) -> roles.AskAfterChildResponse:
        return roles.AskAfterChildResponse(report=run.close and outbox.report(run, run.close))

    return await context.runs.commit(await _last_of_chain(context, request), answer)


async def _last_of_chain(context: Context, request: roles.AskAfterChildRequest) -> Resident:
    with contextlib.suppress(NotFound):
        return await context.runs.find(request.namespace, request.workflow_id, "", request.first_run_id)
    # The id has been used again since.
    run_id = request.first_run_id
    while run_id:
        resident = await context.runs.find(request.namespace, request.workflow_id, run_id)
        run = resident.run
        run_id = run.progress.reset_run_id or (successor_id(run.close) if run.close else "")
    return resident
