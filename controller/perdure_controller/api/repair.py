"""Rerunning a workflow from one of its steps, and checking a stored history."""

from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice import v1 as api

from perdure_controller.api.context import Context
from perdure_controller.api.signal_backlog import check_backlog_is_stored
from perdure_controller.host.deduplication import earlier_start
from perdure_controller.host.runs import Confirmed
from perdure_controller.machine import places, rerunning, starting
from perdure_controller.storage.signing import Damaged
from perdure_protocol import calls, search_attributes
from perdure_protocol.errors import InvalidArgument, Unavailable
from perdure_protocol.proto.repair_pb2 import RerunRequest, RerunResponse, VerifyRequest, VerifyResponse
from perdure_protocol.validation import check_fields, check_name


async def rerun(context: Context, request: RerunRequest) -> RerunResponse:
    """Served by the owner of the new id."""
    check_name("workflow_id", request.workflow_id)
    check_fields(request)
    if request.new_workflow_id == request.workflow_id:
        raise InvalidArgument("A rerun needs a new workflow id. To keep the id, reset the workflow.")
    runs = context.runs
    if request.HasField("search_attributes"):
        search_attributes.stamp(
            request.search_attributes, (await context.namespaces.refresh(request.namespace)).search_attributes
        )
    source: list[HistoryEvent] = []
    while True:
        workflow, current = await runs.open(request.namespace, request.new_workflow_id)
        run_id = earlier_start(workflow, request.request_id)
        if run_id or source:
            break
        await runs.confirm(workflow)
        source = await _source_events(context, request)
        await check_backlog_is_stored(context, request.namespace, source[0])
    async with Confirmed(runs, workflow):
        if not run_id:
            context.check_space()
            starting.admit(current.run if current else None, api.StartWorkflowExecutionRequest())
            run = rerunning.rerun(request, source, context.new_run_id(), runs.clock.now())
            places.queue_up(run, context.policies.rules(run.namespace))
            run_id = runs.adopt(workflow, run, request.request_id).run.run_id
    return RerunResponse(run_id=run_id)


async def verify(context: Context, request: VerifyRequest) -> VerifyResponse:
    runs, store = context.runs, context.store
    resident = await runs.find(request.namespace, request.workflow_id, request.run_id, damaged_too=True)
    await runs.confirm(resident.workflow)
    keys, end = resident.keys, resident.durable_event_id
    chain, next_id = store.chain(keys), 1
    try:
        if resident.fault:
            raise resident.fault
        archived = await store.archived_records(keys) if resident.archived else []
        for record, body in archived or [stored async for stored in store.event_records(keys, 1)]:
            chain.follow(record, body)
            if record.events[0].event_id != next_id:
                break
            next_id = record.events[-1].event_id + 1
        if next_id < end:
            raise Damaged(f"event {next_id} is missing.")
    except Damaged as fault:
        # A run that was purged or archived meanwhile, perhaps by the shard's next owner, is not damaged.
        await runs.confirm(resident.workflow)
        again = await runs.find(*resident.name, damaged_too=True)
        if again.archived != resident.archived:
            raise Unavailable("The run moved to the archive while it was checked.") from None
        again.note_damage(fault)
        return VerifyResponse(run_id=resident.run.run_id, fault=fault.reason)
    return VerifyResponse(run_id=resident.run.run_id, signed_records=chain.signed, unsigned_records=chain.unsigned)


async def _source_events(context: Context, request: RerunRequest) -> list[HistoryEvent]:
    asked = api.GetWorkflowExecutionHistoryRequest(namespace=request.namespace)
    asked.execution.workflow_id, asked.execution.run_id = request.workflow_id, request.run_id
    events: list[HistoryEvent] = []
    while True:
        page = await context.routes.history(request.namespace, request.workflow_id).call(calls.GET_HISTORY, asked)
        events += page.history.events
        if not page.next_page_token:
            return events
        asked.next_page_token = page.next_page_token
