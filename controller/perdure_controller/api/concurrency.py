"""Tells a queued workflow that it has been granted a slot under a concurrency limit."""

from perdure_controller.api.context import Context
from perdure_controller.machine import places
from perdure_controller.machine.state import Run
from perdure_controller.storage.layout import loan_name, place_name
from perdure_protocol.errors import NotFound
from perdure_protocol.proto.roles_pb2 import AdmitRequest, AdmitResponse


async def admit(context: Context, request: AdmitRequest) -> AdmitResponse:
    def take(run: Run) -> None:
        run.check_open()
        place = places.awaited(run)
        if place is None or request.place not in (place_name(run, place), loan_name(run, place)):
            raise NotFound("The workflow does not wait for that place.")
        places.take(run, place, borrowed=request.place != place_name(run, place))

    await context.runs.update(request.namespace, request.workflow_id, "", take)
    return AdmitResponse()
