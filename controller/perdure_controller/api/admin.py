"""Rerunning a workflow from one of its steps, and checking a stored history."""

from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice import v1 as api

from perdure_controller.api.context import HandlerContext
from perdure_controller.api.signal_backlog import check_backlog_is_stored
from perdure_controller.machine import permits, workflow_rerun, workflow_start
from perdure_controller.shard.deduplication import find_duplicate_start
from perdure_controller.shard.runs import CommitBarrier
from perdure_controller.storage.signatures import CorruptHistory
from perdure_protocol import calls, search_attributes
from perdure_protocol.errors import InvalidArgument, Unavailable
from perdure_protocol.proto.repair_pb2 import RerunRequest, RerunResponse, VerifyRequest, VerifyResponse
from perdure_protocol.validation import check_fields, check_name


async def rerun(context: HandlerContext, request: RerunRequest) -> RerunResponse:
    """Served by the owner of the new id."""
    check_name("workflow_id", request.workflow_id)
    check_fields(request)
    if request.new_workflow_id == request.workflow_id:
        raise InvalidArgument("A rerun needs a new workflow id. To keep the id, reset the workflow.")
    runs = context.runs
    if request.HasField("search_attributes"):
        search_attributes.validate_and_type(
            request.search_attributes, (await context.namespaces.refresh(request.namespace)).search_attributes
        )
    source: list[HistoryEvent] = []
    while True:
        workflow, current = await runs.open(request.namespace, request.new_workflow_id)
        run_id = find_duplicate_start(workflow, request.request_id)
        if run_id or source:
            break
        await runs.wait_durable(workflow)
        source = await _source_events(context, request)
        await check_backlog_is_stored(context, request.namespace, source[0])
    async with CommitBarrier(runs, workflow):
        if not run_id:
            context.check_space()
            workflow_start.apply_id_policies(current.run if current else None, api.StartWorkflowExecutionRequest())
            run = workflow_rerun.rerun(request, source, context.new_run_id(), runs.clock.now())
            permits.request_permits(run, context.policies.rules(run.namespace))
            run_id = runs.add_current_run(workflow, run, request.request_id).run.run_id
    return RerunResponse(run_id=run_id)


async def verify(context: HandlerContext, request: VerifyRequest) -> VerifyResponse:
    runs, store = context.runs, context.store
    cached = await runs.find(request.namespace, request.workflow_id, request.run_id, allow_corrupt=True)
    await runs.wait_durable(cached.workflow)
    keys, end = cached.keys, cached.durable_event_id
    chain, next_id = store.chain(keys), 1
    try:
        if cached.corruption:
            raise cached.corruption
        archived = await store.archived_records(keys) if cached.archived else []
        for record, body in archived or [stored async for stored in store.event_records(keys, 1)]:
            chain.follow(record, body)
            if record.events[0].event_id != next_id:
                break
            next_id = record.events[-1].event_id + 1
        if next_id < end:
            raise CorruptHistory(f"event {next_id} is missing.")
    except CorruptHistory as corruption:
        # A run that was purged or archived meanwhile, perhaps by the shard's next owner, is not damaged.
        await runs.wait_durable(cached.workflow)
        again = await runs.find(*cached.name, allow_corrupt=True)
        if again.archived != cached.archived:
            raise Unavailable("The run moved to the archive while it was checked.") from None
        again.mark_corrupt(corruption)
        return VerifyResponse(run_id=cached.run.run_id, fault=corruption.reason)
    return VerifyResponse(run_id=cached.run.run_id, signed_records=chain.signed, unsigned_records=chain.unsigned)


async def _source_events(context: HandlerContext, request: RerunRequest) -> list[HistoryEvent]:
    asked = api.GetWorkflowExecutionHistoryRequest(namespace=request.namespace)
    asked.execution.workflow_id, asked.execution.run_id = request.workflow_id, request.run_id
    events: list[HistoryEvent] = []
    while True:
        page = await context.routes.history(request.namespace, request.workflow_id).call(calls.GET_HISTORY, asked)
        events += page.history.events
        if not page.next_page_token:
            return events
        asked.next_page_token = page.next_page_token
