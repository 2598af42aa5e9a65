"""The pages that list things: runs, task queues and schedules."""

import base64
import contextlib
import json
from collections.abc import Sequence

from aiohttp import web
from temporalio.api.schedule.v1 import Range, ScheduleSpec
from temporalio.api.workflowservice import v1 as api

from perdure_model.presentation import STATUSES
from perdure_model.presentation.durations import format_duration
from perdure_model.presentation.listing import filter_literal, run_duration, run_filter, status_name, status_of
from perdure_model.presentation.task_queues import describe_queues, queue_names
from perdure_protocol import calls
from perdure_protocol.calls import LIST_NAMESPACES
from perdure_protocol.calls.schedules import LIST_SCHEDULES
from perdure_protocol.conversions import nanos
from perdure_protocol.errors import InvalidArgument, PermissionDenied
from perdure_protocol.search_attributes import SCHEDULED_BY
from perdure_web.page_request import PageRequest

_ROWS = 50


async def runs(visit: PageRequest) -> web.Response:
    def matching(status: str) -> str:
        return run_filter(status, visit.text("type"), visit.text("queue"), visit.text("id"), visit.text("filter"))

    request = api.ListWorkflowExecutionsRequest(
        namespace=visit.namespace, query=matching(visit.text("status")), page_size=_ROWS, next_page_token=_token(visit)
    )
    try:
        found = await visit.engine.call(calls.LIST, request)
        counts = await _counts(visit, matching(""), matching("Stalled"))
        problem = ""
    except InvalidArgument as error:
        found, counts, problem = api.ListWorkflowExecutionsResponse(), {}, error.message
    return visit.render(
        "runs.html",
        400 if problem else 200,
        problem=problem,
        counts={status: counts[status] for status in STATUSES if counts.get(status)},
        total=sum(counts.values()) - counts.get("Stalled", 0),
        rows=[(info, status_of(info), run_duration(info, visit.now)) for info in found.executions],
        following=_written(found.next_page_token),
        namespaces=await _namespaces(visit),
    )


async def queues(visit: PageRequest) -> web.Response:
    names = [name for name in await queue_names(visit.engine, visit.namespace) if name > visit.text("page")]
    return visit.render(
        "queues.html",
        queues=await describe_queues(visit.engine, visit.namespace, names[:_ROWS]),
        following=names[_ROWS - 1] if len(names) > _ROWS else "",
        namespaces=await _namespaces(visit),
    )


async def schedules(visit: PageRequest) -> web.Response:
    request = api.ListSchedulesRequest(
        namespace=visit.namespace, maximum_page_size=_ROWS, next_page_token=_token(visit)
    )
    found = await visit.engine.call(LIST_SCHEDULES, request)
    return visit.render(
        "schedules.html",
        rows=[
            (each, _rules(each.info.spec), f"{SCHEDULED_BY} = {filter_literal(each.schedule_id)}")
            for each in found.schedules
        ],
        status_name=status_name,
        following=_written(found.next_page_token),
        namespaces=await _namespaces(visit),
    )


async def _counts(visit: PageRequest, all: str, stalled: str) -> dict[str, int]:
    async def count(query: str) -> api.CountWorkflowExecutionsResponse:
        request = api.CountWorkflowExecutionsRequest(namespace=visit.namespace, query=query)
        return await visit.engine.call(calls.COUNT, request)

    groups = (await count(f"{all} GROUP BY ExecutionStatus")).groups
    counts = {json.loads(group.group_values[0].data): group.count for group in groups}
    counts["Suspended"] = counts.pop("Paused", 0)
    return counts | {"Stalled": (await count(stalled)).count}


async def _namespaces(visit: PageRequest) -> list[str]:
    """For suggestions only: someone who may read one namespace need not be allowed to list them all."""
    with contextlib.suppress(PermissionDenied):
        found = await visit.engine.call(LIST_NAMESPACES, api.ListNamespacesRequest(page_size=200))
        return [each.namespace_info.name for each in found.namespaces]
    return []


def _rules(spec: ScheduleSpec) -> list[str]:
    """Calendars are stored as ranges, and shown as cron lines."""
    rules = [f"every {format_duration(nanos(each.interval))}" for each in spec.interval]
    for each in spec.structured_calendar:
        fields = [(each.minute, 0, 59), (each.hour, 0, 23), (each.day_of_month, 1, 31), (each.month, 1, 12)]
        line = " ".join(_cron_field(*field) for field in [*fields, (each.day_of_week, 0, 6)])
        if (second := _cron_field(each.second, 0, 59)) != "0":
            line += f" at second {second}"
        rules.append(f"{line} in {_cron_field(each.year, 0, 0)}" if each.year else line)
    return rules


def _cron_field(ranges: Sequence[Range], least: int, most: int) -> str:
    def written(part: Range) -> str:
        if part.end <= part.start:
            return str(part.start)
        extent = "*" if part.start == least and part.end >= most else f"{part.start}-{part.end}"
        return f"{extent}/{part.step}" if part.step > 1 else extent

    return ",".join(map(written, ranges)) or "-"


def _token(visit: PageRequest) -> bytes:
    try:
        return base64.urlsafe_b64decode(visit.text("page"))
    except ValueError:
        raise InvalidArgument("The page token is not one that this call returned.") from None


def _written(token: bytes) -> str:
    return base64.urlsafe_b64encode(token).decode()
