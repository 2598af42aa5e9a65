"""The calls that list and count schedules, from the listing that History keeps in the store."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.schedule.v1 import ScheduleListEntry
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.database.query_pool import QueryPool
from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_cluster.registry.schedules import listing_key
from perdure_cluster.store.interface import Item, Range, Store, prefix_end
from perdure_operator.frontend.paging import PAGE_BYTES, page_size
from perdure_operator.frontend.visibility import in_memory
from perdure_operator.frontend.visibility.filters import Filter
from perdure_protocol.calls.schedules import COUNT_SCHEDULES, LIST_SCHEDULES
from perdure_protocol.endpoint import Handlers
from perdure_protocol.search_attributes import BOOL, SCHEDULE_PAUSED, payload_of

_ENTRIES_PER_READ = 200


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
        wanted = in_memory.compile_short_filter(query, registered, "schedules") if query else None
        prefix = listing_key(namespace)
        last = prefix + after
        while True:
            (page,) = await self._store.read([Range(last + b"\0", prefix_end(prefix), _ENTRIES_PER_READ)])
            matching = await self._filtered(page.items, wanted) if wanted else page.items
            for item in matching:
                yield item
            if len(page.items) == page.total:
                return
            last = page.items[-1].key
            await asyncio.sleep(0)

    async def _filtered(self, items: list[Item], wanted: Filter) -> list[Item]:
        summaries = (_as_summary(ScheduleListEntry.FromString(item.value), number) for number, item in enumerate(items))
        matching = await in_memory.matching(self._queries, summaries, wanted)
        return [item for number, item in enumerate(items) if str(number) in matching]


def _as_summary(entry: ScheduleListEntry, number: int) -> WorkflowExecutionInfo:
    summary = WorkflowExecutionInfo(
        status=WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING,
        type=entry.info.workflow_type,
        search_attributes=entry.search_attributes,
    )
    summary.execution.workflow_id, summary.execution.run_id = entry.schedule_id, str(number)
    summary.search_attributes.indexed_fields[SCHEDULE_PAUSED].CopyFrom(payload_of(entry.info.paused, BOOL))
    return summary
