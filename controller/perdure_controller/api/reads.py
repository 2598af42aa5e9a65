"""Reading a run: its description, its history, and its changes."""

from temporalio.api.failure.v1 import Failure
from temporalio.api.workflowservice import v1 as api

from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import views
from perdure_controller.shard.cached_run import CachedRun
from perdure_controller.shard.event_reader import PAGE_EVENTS
from perdure_protocol.conversions import CLOSE_EVENT, parse_token
from perdure_protocol.endpoint import long_poll_timeout
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.records_pb2 import HistoryCursor
from perdure_protocol.proto.worker_pb2 import RunStatus, WatchRunRequest

_HISTORY_WAIT_SECONDS = 20
_WATCH_SECONDS = 600
_REVERSE_PAGE_EVENTS = 256


async def describe(
    context: HandlerContext, request: api.DescribeWorkflowExecutionRequest
) -> api.DescribeWorkflowExecutionResponse:
    target = request.execution
    return await context.runs.update(request.namespace, target.workflow_id, target.run_id, views.describe)


async def watch(context: HandlerContext, request: WatchRunRequest) -> RunStatus:
    runs, namespace, workflow_id, seen = context.runs, request.namespace, request.workflow_id, request.after_version
    cached = await runs.find(namespace, workflow_id, request.run_id, allow_corrupt=True)
    workflow, run_id = cached.workflow, cached.run.run_id
    if seen and (cached.run.close is None or cached.corruption):
        unchanged = max(cached.run.transitions, 1) == seen
        # A long poll must not keep an evicted run in memory.
        del cached
        if unchanged:
            await runs.wait(
                workflow, run_id, lambda now: now.run.transitions != seen, long_poll_timeout(_WATCH_SECONDS)
            )
        cached = await runs.find(namespace, workflow_id, run_id, allow_corrupt=True)
        if request.quiet_seconds > 0 and cached.run.close is None and cached.run.transitions != seen:
            quiet = long_poll_timeout(min(request.quiet_seconds, _WATCH_SECONDS))
            await runs.wait(cached.workflow, run_id, _is_closed, quiet)
            cached = await runs.find(namespace, workflow_id, run_id, allow_corrupt=True)
    status = await runs.commit(cached, views.run_status)
    if cached.corruption:
        status.ClearField("close_event")
        status.version = max(status.version, 1)
        status.task_failure.CopyFrom(Failure(message=cached.corruption.message, source="Server"))
    return status


async def history(
    context: HandlerContext, request: api.GetWorkflowExecutionHistoryRequest
) -> api.GetWorkflowExecutionHistoryResponse:
    runs, namespace, target = context.runs, request.namespace, request.execution
    cursor = _cursor(request.next_page_token) if request.next_page_token else None
    run_id = cursor.run_id if cursor else target.run_id
    first = cursor.next_event_id if cursor else 1
    close_only = request.history_event_filter_type == CLOSE_EVENT
    follows = request.wait_new_event and not (cursor and cursor.end_event_id)

    def has_new_events(cached: CachedRun) -> bool:
        return cached.closed_durably or (not close_only and cached.durable_end_id > first)

    cached = await runs.find(namespace, target.workflow_id, run_id)
    workflow, named = cached.workflow, bool(run_id)
    run_id = cached.run.run_id
    response = api.GetWorkflowExecutionHistoryResponse()
    if follows and not has_new_events(cached):
        del cached
        if not await runs.wait(workflow, run_id, has_new_events, long_poll_timeout(_HISTORY_WAIT_SECONDS)):
            response.history.SetInParent()
            response.next_page_token = HistoryCursor(run_id=run_id, next_event_id=first).SerializeToString()
            return response
        cached = await runs.find(namespace, target.workflow_id, run_id)
    elif not (cursor or (named and cached.closed_durably)):
        # Durable events never change, but which run is current, and where its history ends, may have.
        await runs.wait_durable(workflow)

    if close_only:
        response.history.SetInParent()
        if cached.closed_durably and cached.run.close is not None:
            response.history.events.append(cached.run.close)
        elif follows:
            response.next_page_token = HistoryCursor(run_id=run_id, next_event_id=first).SerializeToString()
        elif cached.run.paused:
            # Temporal's CLI takes a paused run for a closed one, and needs an event here.
            end = cached.durable_end_id
            await context.events.fill(response.history, cached, end - 1, end)
        return response
    cursor = cursor or HistoryCursor(run_id=run_id, next_event_id=1)
    if not follows and not cursor.end_event_id:
        _fix_end(cursor, cached)
    end = min(cursor.end_event_id or cached.durable_end_id, cached.durable_end_id)
    finished = not follows or cached.closed_durably
    page_size = _page_size(request.maximum_page_size, PAGE_EVENTS)
    cursor.next_event_id = await context.events.fill(response.history, cached, min(first, end), end, page_size)
    if cursor.next_event_id < end or not finished:
        response.next_page_token = cursor.SerializeToString()
    else:
        response.history.events.extend(cursor.transient_events)
    return response


async def history_reverse(
    context: HandlerContext, request: api.GetWorkflowExecutionHistoryReverseRequest
) -> api.GetWorkflowExecutionHistoryReverseResponse:
    cursor = _cursor(request.next_page_token) if request.next_page_token else None
    target = request.execution
    cached = await context.runs.find(request.namespace, target.workflow_id, cursor.run_id if cursor else target.run_id)
    await context.runs.wait_durable(cached.workflow)
    end = min(cursor.next_event_id, cached.durable_end_id) if cursor else cached.durable_end_id
    page_size = _page_size(request.maximum_page_size, _REVERSE_PAGE_EVENTS)
    response = api.GetWorkflowExecutionHistoryReverseResponse()
    end = await context.events.fill_reverse(response.history, cached, end, page_size)
    if end > 1:
        response.next_page_token = HistoryCursor(run_id=cached.run.run_id, next_event_id=end).SerializeToString()
    return response


def _fix_end(cursor: HistoryCursor, cached: CachedRun) -> None:
    """Fixes where the pages end. A worker that lost its cache during a task needs that task's transient events too."""
    cursor.end_event_id = cached.durable_end_id
    task = cached.run.task
    if task is not None and task.started_event_id and task.scheduled_event_id == cursor.end_event_id:
        cursor.transient_events.extend(task.transient_events)


def _page_size(requested: int, maximum: int) -> int:
    return min(requested, maximum) if requested > 0 else maximum


def _is_closed(cached: CachedRun) -> bool:
    return cached.run.close is not None


def _cursor(token: bytes) -> HistoryCursor:
    cursor = parse_token(HistoryCursor, token, "page token")
    if cursor.next_event_id < 1 or cursor.end_event_id < 0 or not cursor.run_id:
        raise InvalidArgument("The page token is not one that this server issued.")
    return cursor
