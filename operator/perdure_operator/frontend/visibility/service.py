"""The calls that list and count runs."""

import dataclasses
from typing import Protocol

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.database.interface import Database, Dialect
from perdure_cluster.database.query_pool import QueryPool
from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_cluster.registry.policies import PolicyRegistry
from perdure_cluster.store.interface import Store
from perdure_model.presentation.listing import filter_literal
from perdure_operator.frontend.paging import page_size
from perdure_operator.frontend.visibility import search
from perdure_operator.frontend.visibility.filters import Filter, compile_filter
from perdure_operator.frontend.visibility.read_model import ReadModel
from perdure_operator.frontend.visibility.syntax import invalid
from perdure_protocol import calls
from perdure_protocol.conversions import convert, nanos
from perdure_protocol.endpoint import Caller, Handlers, caller
from perdure_protocol.policy_rules import PolicyRules
from perdure_protocol.search_attributes import KEYWORD, payload_of
from perdure_protocol.summaries import with_implied_fields


class RunListing(Protocol):
    """Where the rows of runs are: the installation's database, or a Frontend's own index."""

    @property
    def database(self) -> Database: ...

    async def catch_up(self) -> None:
        """Returns once the database has the changes that this process knows of."""


class VisibilityService:
    def __init__(
        self,
        store: Store,
        namespaces: NamespaceRegistry,
        queries: QueryPool,
        policies: PolicyRegistry | None = None,
        listing: RunListing | None = None,
    ) -> None:
        self._store = store
        self._namespaces = namespaces
        self._queries = queries
        self._policies = policies
        self._listing = listing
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
        database, wanted = await self._prepare(request.namespace, request.query)
        if wanted.by_status:
            raise invalid("GROUP BY is for counting, not listing")
        summaries, token = await search.page(database, wanted, page_size(request.page_size), request.next_page_token)
        executions = [with_implied_fields(WorkflowExecutionInfo.FromString(summary)) for summary in summaries]
        return api.ListWorkflowExecutionsResponse(executions=executions, next_page_token=token)

    async def _count(self, request: api.CountWorkflowExecutionsRequest) -> api.CountWorkflowExecutionsResponse:
        database, wanted = await self._prepare(request.namespace, request.query)
        response = api.CountWorkflowExecutionsResponse()
        for status, count in await search.count(database, wanted):
            response.count += count
            if wanted.by_status:
                response.groups.add(group_values=[payload_of(status, KEYWORD)], count=count)
        return response

    async def _list_open(
        self, request: api.ListOpenWorkflowExecutionsRequest
    ) -> api.ListOpenWorkflowExecutionsResponse:
        found = await self._list(_as_list_request(request, "StartTime", ["CloseTime IS NULL"]))
        return convert(found, api.ListOpenWorkflowExecutionsResponse)

    async def _list_closed(
        self, request: api.ListClosedWorkflowExecutionsRequest
    ) -> api.ListClosedWorkflowExecutionsResponse:
        conditions = ["CloseTime IS NOT NULL"]
        if request.HasField("status_filter"):
            conditions.append(f"ExecutionStatus = {request.status_filter.status}")
        # Despite its name, Temporal applies start_time_filter to the close time here.
        found = await self._list(_as_list_request(request, "CloseTime", conditions))
        return convert(found, api.ListClosedWorkflowExecutionsResponse)

    async def _prepare(self, namespace: str, text: str) -> tuple[Database, Filter]:
        # Bypass the cache, so that an attribute can be used as soon as any Frontend has registered it.
        registered = dict((await self._namespaces.refresh(namespace)).search_attributes)
        listing = self._open_listing()
        database = listing.database
        # A long filter takes too long to parse on the event loop.
        wanted = await self._queries.run(lambda _: compile_filter(text, namespace, registered, database.dialect))
        who = caller.get()
        if self._policies and who and who.name:
            wanted = _only_readable(wanted, self._policies.rules(namespace), who, database.dialect)
        await listing.catch_up()
        return database, wanted

    async def current_database(self) -> Database:
        listing = self._open_listing()
        await listing.catch_up()
        return listing.database

    def _open_listing(self) -> RunListing:
        if self._listing is None:
            self._listing = self._model = ReadModel(self._store, self._queries)
        return self._listing


def _only_readable(wanted: Filter, rules: PolicyRules, who: Caller, dialect: Dialect) -> Filter:
    """Leaves out the runs of reserved workflow types that the caller may not read."""
    if not rules.has_type_acl:
        return wanted
    is_reserved, reserved = dialect.matches_any("WorkflowType", rules.reserved_types)
    is_allowed, allowed = dialect.matches_any("WorkflowType", rules.allowed_types(who.account, "read"))
    return dataclasses.replace(
        wanted,
        condition=f"{wanted.condition} AND (NOT ({is_reserved}) OR {is_allowed})",
        parameters=[*wanted.parameters, reserved, allowed],
    )


def _as_list_request(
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
