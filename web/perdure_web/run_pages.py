"""The pages about one run: its timeline, its events, and one event in full."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from google.protobuf import json_format
from temporalio.api.history.v1 import HistoryEvent

from perdure_model.definition import step_summary
from perdure_model.presentation.events import event_name, event_summary, payloads_in
from perdure_model.presentation.listing import labels_of, run_duration, status_of
from perdure_model.presentation.outcome import next_run_id, result_payloads, run_traceback
from perdure_model.presentation.payloads import format_payload, format_payloads
from perdure_model.presentation.status import summarize_status
from perdure_model.presentation.timeline import MAX_TEXT_LENGTH, Span, Timeline, read_events
from perdure_protocol.conversions import nanos
from perdure_protocol.errors import NotFound
from perdure_protocol.limits import PAYLOAD_BYTES
from perdure_protocol.proto.worker_pb2 import RunStatus
from perdure_web import graph
from perdure_web.page_request import PageRequest

_ROWS = 100
_TIMELINES_KEPT = 8

_SHOWN: dict[str, Callable[[Span], bool]] = {
    "": lambda span: True,
    "open": lambda span: not span.ended,
    "errors": lambda span: span.failed or bool(span.failure),
}


@dataclass
class _Reading:
    timeline: Timeline = field(default_factory=Timeline)
    drawing: graph.GraphLayout | None = None


class RunPages:
    """An open page asks again every second, so the latest timelines are kept, and only new events are read."""

    def __init__(self) -> None:
        self._readings: dict[tuple[str, ...], _Reading] = {}

    async def spans(self, visit: PageRequest, run: RunStatus) -> list[Span]:
        return (await self._read(visit, run)).timeline.spans(run)

    async def timeline(self, visit: PageRequest) -> web.Response:
        run = await visit.run()
        reading = await self._read(visit, run)
        timeline, info = reading.timeline, run.description.workflow_execution_info
        if timeline.definition and reading.drawing is None:
            reading.drawing = await asyncio.to_thread(graph.lay_out, timeline.definition)
        spans = timeline.spans(run)
        by_view = {name: list(filter(test, spans)) for name, test in _SHOWN.items()}
        chosen = by_view.get(visit.text("show"), spans)
        # The last page comes first, since that is where a run is stuck. It is always a full one.
        page = min(visit.number("page"), pages := math.ceil(len(chosen) / _ROWS)) or pages
        first = max(min((page - 1) * _ROWS, len(chosen) - _ROWS), 0)
        rows = chosen[first : first + _ROWS]
        began = rows[0].began if rows else 0
        summary, result = step_summary(info.memo), result_payloads(run)
        return visit.render(
            "timeline.html",
            **heading(visit, run),
            trace=run_traceback(run),
            input=timeline.input,
            result=None if result is None else format_payloads(result, MAX_TEXT_LENGTH),
            labels=[(name, format_payload(value, 200)) for name, value in labels_of(info).items()][:_ROWS],
            parent_namespace=timeline.parent_namespace,
            previous_run=timeline.previous_run_id,
            next_run=next_run_id(run),
            summary=summary,
            drawing=reading.drawing,
            steps=graph.step_states(reading.drawing, summary) if reading.drawing else {},
            sizes={name: len(each) for name, each in by_view.items()},
            rows=rows,
            first=first,
            total=len(chosen),
            page=page,
            pages=pages,
            began=began,
            extent=max([1, *((span.ended or visit.now) - began for span in rows)]),
        )

    async def events(self, visit: PageRequest) -> web.Response:
        run = await visit.run()
        first = max(visit.number("from"), 1)
        events = await _events(visit, run, first, _ROWS)
        rows = [(event, event_name(event), event_summary(event)) for event in events]
        return visit.render("events.html", **heading(visit, run), rows=rows, first=first, size=_ROWS)

    async def event(self, visit: PageRequest) -> web.Response:
        run = await visit.run()
        (event,) = await _events(visit, run, visit.number("event"), 1)
        payloads = [(name, format_payload(payload, PAYLOAD_BYTES)) for name, payload in payloads_in(event)]
        record = json_format.MessageToJson(event, ensure_ascii=False)
        return visit.render(
            "event.html", **heading(visit, run), event=event, name=event_name(event), payloads=payloads, record=record
        )

    async def _read(self, visit: PageRequest, run: RunStatus) -> _Reading:
        execution = run.description.workflow_execution_info.execution
        key = (visit.token, visit.namespace, execution.workflow_id, execution.run_id)
        reading = self._readings[key] = self._readings.pop(key, _Reading())
        if len(self._readings) > _TIMELINES_KEPT:
            del self._readings[next(iter(self._readings))]
        await reading.timeline.catch_up(visit.engine, visit.namespace, run)
        return reading


def heading(visit: PageRequest, run: RunStatus) -> dict[str, Any]:
    """What every page about a run shows."""
    info = run.description.workflow_execution_info
    verdict = summarize_status(run, visit.now)
    return {
        "info": info,
        "here": {"ns": visit.namespace, "id": info.execution.workflow_id, "run": info.execution.run_id},
        "status": status_of(info, verdict.stalled),
        "verdict": verdict,
        "taken": run_duration(info, visit.now),
        "open": not nanos(info.close_time),
    }


async def _events(visit: PageRequest, run: RunStatus, first: int, count: int) -> list[HistoryEvent]:
    info = run.description.workflow_execution_info
    if not 1 <= first <= info.history_length:
        raise NotFound(f"The run has events 1 to {info.history_length}, and no event {first}.")
    last = min(first + count - 1, info.history_length)
    return await read_events(visit.engine, visit.namespace, info.execution, first, last)
