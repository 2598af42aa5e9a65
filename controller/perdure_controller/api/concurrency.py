"""Tells a queued workflow that it has been granted a slot under a concurrency limit."""

from perdure_controller.api.context import Context
from perdure_controller.machine import places
from perdure_controller.machine.state import Run
from perdure_controller.storage.layout import loan_name, place_name
from perdure_protocol.proto.roles_pb2 import AdmitRequest, AdmitResponse


async def admit(context: Context, request: AdmitRequest) -> AdmitResponse:
    def take(run: Run) -> None:
        place = places.awaited(run)
        borrowed = place is not None and request.place == loan_name(run, place)
        granted = borrowed or (place is not None and request.place == place_name(run, place))
        places.take(run, place if granted else None, borrowed=borrowed)

    await context.runs.update(request.namespace, request.workflow_id, "", take)
    return AdmitResponse()
