"""The list pages: runs, task queues and schedules."""

import base64
import contextlib
import json

from aiohttp import web
from temporalio.api.workflowservice import v1 as api

from perdure_model.presentation import STATUSES
from perdure_model.presentation.listing import filter_literal, run_duration, run_filter, status_name, status_of
from perdure_model.presentation.schedules import spec_lines
from perdure_model.presentation.task_queues import describe_queues, queue_names
from perdure_protocol import calls
from perdure_protocol.calls import LIST_NAMESPACES
from perdure_protocol.calls.schedules import LIST_SCHEDULES
from perdure_protocol.errors import InvalidArgument, PermissionDenied
from perdure_protocol.search_attributes import SCHEDULED_BY
from perdure_web.page_request import PageRequest

_PAGE_SIZE = 50


async def runs(req: PageRequest) -> web.Response:
    def query_for(status: str) -> str:
        return run_filter(status, req.text("type"), req.text("queue"), req.text("id"), req.text("filter"))

    query = query_for(req.text("status"))
    request = api.ListWorkflowExecutionsRequest(
        namespace=req.namespace, query=query, page_size=_PAGE_SIZE, next_page_token=_page_token(req)
    )
    try:
        found = await req.engine.call(calls.LIST, request)
        counts = await _counts(req, query_for(""), query_for("Stalled"))
        problem = ""
    except InvalidArgument as error:
        found, counts, problem = api.ListWorkflowExecutionsResponse(), {}, error.message
    return req.render(
        "runs.html",
        400 if problem else 200,
        problem=problem,
        counts={status: counts[status] for status in STATUSES if counts.get(status)},
        total=sum(counts.values()) - counts.get("Stalled", 0),
        rows=[(info, status_of(info), run_duration(info, req.now)) for info in found.executions],
        next_page=_encode_page_token(found.next_page_token),
        namespaces=await _namespaces(req),
    )


async def queues(req: PageRequest) -> web.Response:
    names = [name for name in await queue_names(req.engine, req.namespace) if name > req.text("page")]
    return req.render(
        "queues.html",
        queues=await describe_queues(req.engine, req.namespace, names[:_PAGE_SIZE]),
        next_page=names[_PAGE_SIZE - 1] if len(names) > _PAGE_SIZE else "",
        namespaces=await _namespaces(req),
    )


async def schedules(req: PageRequest) -> web.Response:
    request = api.ListSchedulesRequest(
        namespace=req.namespace, maximum_page_size=_PAGE_SIZE, next_page_token=_page_token(req)
    )
    found = await req.engine.call(LIST_SCHEDULES, request)
    return req.render(
        "schedules.html",
        rows=[
            (each, spec_lines(each.info.spec), f"{SCHEDULED_BY} = {filter_literal(each.schedule_id)}")
            for each in found.schedules
        ],
        status_name=status_name,
        next_page=_encode_page_token(found.next_page_token),
        namespaces=await _namespaces(req),
    )


async def _counts(req: PageRequest, query_all: str, query_stalled: str) -> dict[str, int]:
    async def count(query: str) -> api.CountWorkflowExecutionsResponse:
        request = api.CountWorkflowExecutionsRequest(namespace=req.namespace, query=query)
        return await req.engine.call(calls.COUNT, request)

    groups = (await count(f"{query_all} GROUP BY ExecutionStatus")).groups
    counts = {json.loads(group.group_values[0].data): group.count for group in groups}
    counts["Suspended"] = counts.pop("Paused", 0)
    return counts | {"Stalled": (await count(query_stalled)).count}


async def _namespaces(req: PageRequest) -> list[str]:
    """For suggestions only: someone who may read one namespace need not be allowed to list them all."""
    with contextlib.suppress(PermissionDenied):
        found = await req.engine.call(LIST_NAMESPACES, api.ListNamespacesRequest(page_size=200))
        return [each.namespace_info.name for each in found.namespaces]
    return []


def _page_token(req: PageRequest) -> bytes:
    try:
        return base64.urlsafe_b64decode(req.text("page"))
    except ValueError:
        raise InvalidArgument("The page token is not one that this call returned.") from None


def _encode_page_token(token: bytes) -> str:
    return base64.urlsafe_b64encode(token).decode()
