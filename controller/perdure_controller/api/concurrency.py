"""The call that grants a queued workflow a permit under a concurrency limit."""

from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import permits
from perdure_controller.machine.state import Run
from perdure_controller.storage.layout import loan_name, permit_name
from perdure_protocol.errors import NotFound
from perdure_protocol.proto.roles_pb2 import GrantPermitRequest, GrantPermitResponse


async def grant_permit(context: HandlerContext, request: GrantPermitRequest) -> GrantPermitResponse:
    def acquire(run: Run) -> None:
        run.check_open()
        permit = permits.next_awaited(run)
        if permit is None or request.permit not in (permit_name(run, permit), loan_name(run, permit)):
            raise NotFound("The workflow does not wait for that slot.")
        permits.acquire(run, permit, borrowed=request.permit != permit_name(run, permit))

    await context.runs.update(request.namespace, request.workflow_id, "", acquire)
    return GrantPermitResponse()
