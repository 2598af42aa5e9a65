"""The calls that list and count schedules, from the listing that History keeps in the store."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from functools import partial

from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.schedule.v1 import ScheduleListEntry
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.database.query_pool import QueryPool
from perdure_cluster.database.run_rows import RunRows
from perdure_cluster.database.sqlite import SqliteConnection, SqliteDialect
from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_cluster.registry.schedules import listing_key
from perdure_cluster.store.interface import Item, Range, Store, prefix_end
from perdure_operator.frontend.paging import PAGE_BYTES, page_size
from perdure_operator.frontend.visibility.filters import Filter, compile_filter
from perdure_operator.frontend.visibility.search import within_time_limit
from perdure_operator.frontend.visibility.syntax import invalid
from perdure_protocol.calls.schedules import COUNT_SCHEDULES, LIST_SCHEDULES
from perdure_protocol.endpoint import Handlers
from perdure_protocol.search_attributes import BOOL, SCHEDULE_PAUSED, payload_of

_ENTRIES_PER_READ = 200
# A filter on schedules is parsed on the event loop, so it must be short.
_MAX_FILTER_CHARACTERS = 4096


class ScheduleListing:
    def __init__(self, store: Store, namespaces: NamespaceRegistry, queries: QueryPool) -> None:
        self._store = store
        self._namespaces = namespaces
        self._queries = queries

    def register(self, handlers: Handlers) -> None:
        handlers.add(LIST_SCHEDULES, self._list)
        handlers.add(COUNT_SCHEDULES, self._count)

    async def _list(self, request: api.ListSchedulesRequest) -> api.ListSchedulesResponse:
        response = api.ListSchedulesResponse()
        size, bytes_left, last = page_size(request.maximum_page_size), PAGE_BYTES, b""
        async with contextlib.aclosing(self._scan(request.namespace, request.query, request.next_page_token)) as items:
            async for item in items:
                bytes_left -= len(item.value)
                if len(response.schedules) == size or bytes_left < 0:
                    response.next_page_token = last.removeprefix(listing_key(request.namespace))
                    break
                response.schedules.add().ParseFromString(item.value)
                last = item.key
        return response

    async def _count(self, request: api.CountSchedulesRequest) -> api.CountSchedulesResponse:
        return api.CountSchedulesResponse(count=sum([1 async for _ in self._scan(request.namespace, request.query)]))

    async def _scan(self, namespace: str, query: str, after: bytes = b"") -> AsyncGenerator[Item, None]:
        registered = (await self._namespaces.refresh(namespace)).search_attributes
        if len(query) > _MAX_FILTER_CHARACTERS:
            raise invalid(f"a filter on schedules has at most {_MAX_FILTER_CHARACTERS} characters")
        wanted = compile_filter(query, "", registered, SqliteDialect()) if query else None
        if wanted and (wanted.by_status or wanted.order):
            raise invalid("schedules are listed by id, and cannot be grouped or put in another order")
        prefix = listing_key(namespace)
        last = prefix + after
        while True:
            (page,) = await self._store.read([Range(last + b"\0", prefix_end(prefix), _ENTRIES_PER_READ)])
            with within_time_limit():
                matching = await self._queries.run(partial(_filtered, page.items, wanted)) if wanted else page.items
            for item in matching:
                yield item
            if len(page.items) == page.total:
                return
            last = page.items[-1].key
            await asyncio.sleep(0)


def _filtered(items: list[Item], wanted: Filter, should_stop: Callable[[], bool]) -> list[Item]:
    """Indexes each schedule as if it were an open run, so that one filter language serves both."""
    rows = RunRows()
    for number, item in enumerate(items):
        rows.put(0, "", _as_summary(ScheduleListEntry.FromString(item.value), number))
    with contextlib.closing(SqliteConnection()) as index:
        index.create_tables()
        index.write(rows.statements())
        index.interrupt_when(should_stop)
        matching = index.read(f"SELECT RunId FROM {wanted.tables} WHERE {wanted.condition}", wanted.parameters)
    return [items[number] for number in sorted(int(run_id) for (run_id,) in matching)]


def _as_summary(entry: ScheduleListEntry, number: int) -> WorkflowExecutionInfo:
    summary = WorkflowExecutionInfo(
        status=WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING,
        type=entry.info.workflow_type,
        search_attributes=entry.search_attributes,
    )
    summary.execution.workflow_id, summary.execution.run_id = entry.schedule_id, str(number)
    summary.search_attributes.indexed_fields[SCHEDULE_PAUSED].CopyFrom(payload_of(entry.info.paused, BOOL))
    return summary
