"""The calls that list and count runs."""

import contextvars
from collections.abc import Callable
from typing import TypeVar

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_cluster.store.interface import Store
from perdure_model.presentation.listing import filter_literal
from perdure_operator.frontend.paging import page_size
from perdure_operator.frontend.visibility.filters import Filter, compile_filter
from perdure_operator.frontend.visibility.index import IndexReader
from perdure_operator.frontend.visibility.query_pool import QueryPool
from perdure_operator.frontend.visibility.read_model import ReadModel
from perdure_operator.frontend.visibility.syntax import invalid
from perdure_protocol import calls
from perdure_protocol.conversions import nanos
from perdure_protocol.endpoint import Handlers
from perdure_protocol.search_attributes import KEYWORD, payload_of

Result = TypeVar("Result")


class VisibilityService:
    def __init__(
        self,
        store: Store,
        namespaces: NamespaceRegistry,
        queries: QueryPool,
        narrow: Callable[[str, Filter], Filter] = lambda namespace, wanted: wanted,
    ) -> None:
        self._store = store
        self._namespaces = namespaces
        self._queries = queries
        self._narrow = narrow
        self._model: ReadModel | None = None

    def register(self, handlers: Handlers) -> None:
        handlers.add(calls.LIST, self._list)
        handlers.add(calls.COUNT, self._count)
        handlers.add(calls.LIST_OPEN, self._list_open)
        handlers.add(calls.LIST_CLOSED, self._list_closed)

    async def close(self) -> None:
        if self._model:
            await self._model.close()

    async def _list(self, request: api.ListWorkflowExecutionsRequest) -> api.ListWorkflowExecutionsResponse:
        def read(index: IndexReader, wanted: Filter) -> api.ListWorkflowExecutionsResponse:
            if wanted.by_status:
                raise invalid("GROUP BY is for counting, not listing")
            size = page_size(request.page_size)
            summaries, token = index.page(request.namespace, wanted, size, request.next_page_token)
            executions = map(WorkflowExecutionInfo.FromString, summaries)
            return api.ListWorkflowExecutionsResponse(executions=executions, next_page_token=token)

        return await self._query(request.namespace, request.query, read)

    async def _count(self, request: api.CountWorkflowExecutionsRequest) -> api.CountWorkflowExecutionsResponse:
        def read(index: IndexReader, wanted: Filter) -> api.CountWorkflowExecutionsResponse:
            response = api.CountWorkflowExecutionsResponse()
            for status, count in index.count(request.namespace, wanted):
                response.count += count
                if wanted.by_status:
                    response.groups.add(group_values=[payload_of(status, KEYWORD)], count=count)
            return response

        return await self._query(request.namespace, request.query, read)

    async def _list_open(
        self, request: api.ListOpenWorkflowExecutionsRequest
    ) -> api.ListOpenWorkflowExecutionsResponse:
        found = await self._list(_as_filtered(request, "StartTime", ["CloseTime IS NULL"]))
        return api.ListOpenWorkflowExecutionsResponse(
            executions=found.executions, next_page_token=found.next_page_token
        )

    async def _list_closed(
        self, request: api.ListClosedWorkflowExecutionsRequest
    ) -> api.ListClosedWorkflowExecutionsResponse:
        conditions = ["CloseTime IS NOT NULL"]
        if request.HasField("status_filter"):
            conditions.append(f"ExecutionStatus = {request.status_filter.status}")
        # Despite its name, Temporal applies start_time_filter to the close time here.
        found = await self._list(_as_filtered(request, "CloseTime", conditions))
        return api.ListClosedWorkflowExecutionsResponse(
            executions=found.executions, next_page_token=found.next_page_token
        )

    async def _query(self, namespace: str, text: str, read: Callable[[IndexReader, Filter], Result]) -> Result:
        # From the store, so that an attribute can be used as soon as any Frontend has registered it.
        registered = dict((await self._namespaces.refresh(namespace)).search_attributes)
        self._model = self._model or ReadModel(self._store, self._queries)
        # The query runs on another thread, where the caller is not known.
        as_caller = contextvars.copy_context().run
        return await self._model.query(
            lambda index: read(index, as_caller(self._narrow, namespace, compile_filter(text, registered)))
        )


def _as_filtered(
    request: api.ListOpenWorkflowExecutionsRequest | api.ListClosedWorkflowExecutionsRequest,
    time_field: str,
    conditions: list[str],
) -> api.ListWorkflowExecutionsRequest:
    times, run = request.start_time_filter, request.execution_filter
    for sign, time in ((">=", times.earliest_time), ("<=", times.latest_time)):
        if time.seconds > 0:
            conditions.append(f"{time_field} {sign} {nanos(time)}")
    names = {"WorkflowId": run.workflow_id, "RunId": run.run_id, "WorkflowType": request.type_filter.name}
    conditions += [f"{field} = {filter_literal(name)}" for field, name in names.items() if name]
    return api.ListWorkflowExecutionsRequest(
        namespace=request.namespace,
        page_size=request.maximum_page_size,
        next_page_token=request.next_page_token,
        query=f"{' AND '.join(conditions)} ORDER BY {time_field} DESC",
    )
