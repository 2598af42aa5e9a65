"""Frontend's side of schedules: it checks and routes the calls on one, and lists them itself."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any

from temporalio.api.enums.v1 import WorkflowExecutionStatus, WorkflowIdReusePolicy
from temporalio.api.schedule.v1 import ScheduleListEntry
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_cluster.registry.schedules import listing_key
from perdure_cluster.store.interface import Item, Range, Store, prefix_end
from perdure_operator.frontend.paging import PAGE_BYTES, page_size
from perdure_operator.frontend.visibility.filters import Filter, compile_filter
from perdure_operator.frontend.visibility.index import VisibilityIndex
from perdure_operator.frontend.visibility.query_pool import QueryPool
from perdure_operator.frontend.visibility.syntax import invalid
from perdure_protocol.calls import schedules as calls
from perdure_protocol.endpoint import Call, Handlers, Routes, routed_calls
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.search_attributes import BOOL, SCHEDULE_PAUSED, is_removal, payload_of, validate_and_type
from perdure_protocol.validation import check_name, check_start

_ENTRIES_PER_READ = 200
# A filter on schedules is parsed on the event loop, so it must be short.
_FILTER_CHARACTERS = 4096


def register(
    handlers: Handlers, routes: Routes, namespaces: NamespaceRegistry, store: Store, queries: QueryPool
) -> None:
    async def route(call: Call[Any, Any], request: Any) -> Any:
        schedule_id = getattr(request, call.route)
        check_name(call.route, schedule_id)
        if call in (calls.CREATE_SCHEDULE, calls.UPDATE_SCHEDULE):
            request = await _checked(request, namespaces)
        else:
            await namespaces.get(request.namespace)
        return await routes.history(request.namespace, schedule_id).call(call, request)

    for call in routed_calls(calls):
        handlers.add(call, partial(route, call))
    handlers.add(calls.LIST_SCHEDULES, partial(_list, namespaces, store, queries))
    handlers.add(calls.COUNT_SCHEDULES, partial(_count, namespaces, store, queries))


async def _checked(
    given: api.CreateScheduleRequest | api.UpdateScheduleRequest, namespaces: NamespaceRegistry
) -> api.CreateScheduleRequest | api.UpdateScheduleRequest:
    """A copy with typed search attributes. An action that could not start is refused now, not when it is due."""
    registered = (await namespaces.refresh(given.namespace)).search_attributes
    request = type(given).FromString(given.SerializeToString())
    workflow = request.schedule.action.start_workflow
    if not workflow.workflow_id:
        raise InvalidArgument("A schedule needs an action that starts a workflow, with a workflow id.")
    if workflow.cron_schedule:
        raise InvalidArgument("A scheduled workflow cannot have a cron schedule of its own.")
    if workflow.workflow_id_reuse_policy > WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE:
        raise InvalidArgument("A scheduled workflow cannot have an id reuse policy.")
    for attributes in (request.search_attributes, workflow.search_attributes):
        validate_and_type(attributes, registered)
        for name in [name for name, payload in attributes.indexed_fields.items() if is_removal(payload)]:
            del attributes.indexed_fields[name]
    start = calls.start_request(request.namespace, request.schedule_id, workflow, 0)
    start.workflow_id += f"-{calls.time_text(0)}"
    validate_and_type(start.search_attributes, registered)
    check_start(start)
    return request


async def _list(
    namespaces: NamespaceRegistry, store: Store, queries: QueryPool, request: api.ListSchedulesRequest
) -> api.ListSchedulesResponse:
    response = api.ListSchedulesResponse()
    size, room, last = page_size(request.maximum_page_size), PAGE_BYTES, b""
    async with contextlib.aclosing(_matching(namespaces, store, queries, request, request.next_page_token)) as items:
        async for item in items:
            room -= len(item.value)
            if len(response.schedules) == size or room < 0:
                response.next_page_token = last.removeprefix(listing_key(request.namespace))
                break
            response.schedules.add().ParseFromString(item.value)
            last = item.key
    return response


async def _count(
    namespaces: NamespaceRegistry, store: Store, queries: QueryPool, request: api.CountSchedulesRequest
) -> api.CountSchedulesResponse:
    return api.CountSchedulesResponse(count=sum([1 async for _ in _matching(namespaces, store, queries, request, b"")]))


async def _matching(
    namespaces: NamespaceRegistry,
    store: Store,
    queries: QueryPool,
    request: api.ListSchedulesRequest | api.CountSchedulesRequest,
    after: bytes,
) -> AsyncGenerator[Item, None]:
    registered = (await namespaces.refresh(request.namespace)).search_attributes
    if len(request.query) > _FILTER_CHARACTERS:
        raise invalid(f"a filter on schedules has at most {_FILTER_CHARACTERS} characters")
    wanted = compile_filter(request.query, registered) if request.query else None
    if wanted and (wanted.by_status or wanted.order):
        raise invalid("schedules are listed by id, and cannot be grouped or put in another order")
    prefix = listing_key(request.namespace)
    last = prefix + after
    while True:
        (page,) = await store.read([Range(last + b"\0", prefix_end(prefix), _ENTRIES_PER_READ)])
        matching = await queries.run(partial(_filtered, page.items, wanted)) if wanted else page.items
        for item in matching:
            yield item
        if len(page.items) == page.total:
            return
        last = page.items[-1].key
        await asyncio.sleep(0)


def _filtered(items: list[Item], wanted: Filter, should_stop: Callable[[], bool]) -> list[Item]:
    """Indexes each schedule as if it were an open run, so that one filter language serves both."""
    with contextlib.closing(VisibilityIndex(in_memory=True)) as index:
        index.apply({item.key: ("", _as_summary(ScheduleListEntry.FromString(item.value))) for item in items})
        index.interrupt_when(should_stop)
        matching = set(index.matching_keys(wanted))
    return [item for item in items if item.key in matching]


def _as_summary(entry: ScheduleListEntry) -> bytes:
    summary = WorkflowExecutionInfo(
        status=WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING,
        type=entry.info.workflow_type,
        search_attributes=entry.search_attributes,
    )
    summary.execution.workflow_id = entry.schedule_id
    summary.search_attributes.indexed_fields[SCHEDULE_PAUSED].CopyFrom(payload_of(entry.info.paused, BOOL))
    return summary.SerializeToString()
