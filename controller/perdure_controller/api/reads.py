"""Reading a run: its description, its history, and its changes."""

from temporalio.api.failure.v1 import Failure
from temporalio.api.workflowservice import v1 as api

from perdure_controller.api.context import Context
from perdure_controller.host.events import PAGE_EVENTS
from perdure_controller.host.residents import Resident
from perdure_controller.machine import describing
from perdure_protocol.endpoint import patience
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.records_pb2 import HistoryCursor
from perdure_protocol.proto.worker_pb2 import RunStatus, WatchRunRequest
from perdure_protocol.protos import CLOSE_EVENT, parse_token

_HISTORY_WAIT_SECONDS = 20
_WATCH_SECONDS = 600
_REVERSE_PAGE_EVENTS = 256


async def describe(
    context: Context, request: api.DescribeWorkflowExecutionRequest
) -> api.DescribeWorkflowExecutionResponse:
    target = request.execution
    return await context.runs.update(request.namespace, target.workflow_id, target.run_id, describing.describe)


async def watch(context: Context, request: WatchRunRequest) -> RunStatus:
    runs, namespace, workflow_id, seen = context.runs, request.namespace, request.workflow_id, request.after_version
    resident = await runs.find(namespace, workflow_id, request.run_id, damaged_too=True)
    workflow, run_id = resident.workflow, resident.run.run_id
    if seen and (resident.run.close is None or resident.fault):
        unchanged = max(resident.run.progress.transitions, 1) == seen
        # A sleeping run must be free to leave memory while it is watched.
        del resident
        if unchanged:
            await runs.wait(
                workflow, run_id, lambda now: now.run.progress.transitions != seen, patience(_WATCH_SECONDS)
            )
        resident = await runs.find(namespace, workflow_id, run_id, damaged_too=True)
        if request.quiet_seconds > 0 and resident.run.close is None and resident.run.progress.transitions != seen:
            quiet = patience(min(request.quiet_seconds, _WATCH_SECONDS))
            await runs.wait(resident.workflow, run_id, _is_closed, quiet)
            resident = await runs.find(namespace, workflow_id, run_id, damaged_too=True)
    status = await runs.commit(resident, describing.run_status)
    if resident.fault:
        status.ClearField("close_event")
        status.version = max(status.version, 1)
        status.task_failure.CopyFrom(Failure(message=resident.fault.message, source="Server"))
    return status


async def history(
    context: Context, request: api.GetWorkflowExecutionHistoryRequest
) -> api.GetWorkflowExecutionHistoryResponse:
    runs, namespace, target = context.runs, request.namespace, request.execution
    cursor = _cursor(request.next_page_token) if request.next_page_token else None
    run_id = cursor.run_id if cursor else target.run_id
    first = cursor.next_event_id if cursor else 1
    close_only = request.history_event_filter_type == CLOSE_EVENT
    follows = request.wait_new_event and not (cursor and cursor.end_event_id)

    def has_news(resident: Resident) -> bool:
        return resident.closed_durably or (not close_only and resident.durable_event_id > first)

    resident = await runs.find(namespace, target.workflow_id, run_id)
    workflow, named = resident.workflow, bool(run_id)
    run_id = resident.run.run_id
    response = api.GetWorkflowExecutionHistoryResponse()
    if follows and not has_news(resident):
        del resident
        if not await runs.wait(workflow, run_id, has_news, patience(_HISTORY_WAIT_SECONDS)):
            response.history.SetInParent()
            response.next_page_token = HistoryCursor(run_id=run_id, next_event_id=first).SerializeToString()
            return response
        resident = await runs.find(namespace, target.workflow_id, run_id)
    elif not (cursor or (named and resident.closed_durably)):
        # Durable events never change, but which run is current, and where its history ends, may have.
        await runs.confirm(workflow)

    if close_only:
        response.history.SetInParent()
        if resident.closed_durably and resident.run.close is not None:
            response.history.events.append(resident.run.close)
        elif follows:
            response.next_page_token = HistoryCursor(run_id=run_id, next_event_id=first).SerializeToString()
        elif resident.run.paused:
            # Temporal's CLI takes a paused run for a closed one, and needs an event here.
            end = resident.durable_event_id
            await context.events.fill(response.history, resident, end - 1, end)
        return response
    cursor = cursor or HistoryCursor(run_id=run_id, next_event_id=1)
    if not follows and not cursor.end_event_id:
        _end_here(cursor, resident)
    end = min(cursor.end_event_id or resident.durable_event_id, resident.durable_event_id)
    finished = not follows or resident.closed_durably
    most = min(request.maximum_page_size, PAGE_EVENTS) if request.maximum_page_size > 0 else PAGE_EVENTS
    cursor.next_event_id = await context.events.fill(response.history, resident, min(first, end), end, most)
    if cursor.next_event_id < end or not finished:
        response.next_page_token = cursor.SerializeToString()
    else:
        response.history.events.extend(cursor.unwritten)
    return response


async def history_reverse(
    context: Context, request: api.GetWorkflowExecutionHistoryReverseRequest
) -> api.GetWorkflowExecutionHistoryReverseResponse:
    cursor = _cursor(request.next_page_token) if request.next_page_token else None
    target = request.execution
    resident = await context.runs.find(
        request.namespace, target.workflow_id, cursor.run_id if cursor else target.run_id
    )
    await context.runs.confirm(resident.workflow)
    end = min(cursor.next_event_id, resident.durable_event_id) if cursor else resident.durable_event_id
    most = (
        min(request.maximum_page_size, _REVERSE_PAGE_EVENTS) if request.maximum_page_size > 0 else _REVERSE_PAGE_EVENTS
    )
    response = api.GetWorkflowExecutionHistoryReverseResponse()
    end = await context.events.fill_reverse(response.history, resident, end, most)
    if end > 1:
        response.next_page_token = HistoryCursor(run_id=resident.run.run_id, next_event_id=end).SerializeToString()
    return response


def _end_here(cursor: HistoryCursor, resident: Resident) -> None:
    """A worker that has lost its cache in mid-task needs that task's events too, written or not."""
    cursor.end_event_id = resident.durable_event_id
    task = resident.run.task
    if task is not None and task.started_event_id and task.scheduled_event_id == cursor.end_event_id:
        cursor.unwritten.extend(task.unwritten)


def _is_closed(resident: Resident) -> bool:
    return resident.run.close is not None


def _cursor(token: bytes) -> HistoryCursor:
    cursor = parse_token(HistoryCursor, token, "page token")
    if cursor.next_event_id < 1 or cursor.end_event_id < 0 or not cursor.run_id:
        raise InvalidArgument("The page token is not one that this server issued.")
    return cursor
