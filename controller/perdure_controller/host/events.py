"""Reads a run's events a page at a time: from memory if they are recent, else from the store."""

import bisect
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from temporalio.api.history.v1 import History, HistoryEvent
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueResponse

from perdure_controller.host.residents import Recent, Resident
from perdure_controller.machine.transfer import Dispatched
from perdure_controller.storage.loading import RunReader
from perdure_controller.storage.signing import Damaged
from perdure_protocol.errors import Unavailable
from perdure_protocol.limits import MIB
from perdure_protocol.proto.records_pb2 import HistoryCursor, Record

PAGE_EVENTS = 2000
# With a largest event on top, a page stays under the 4 MiB that gRPC clients take by default.
PAGE_BYTES = MIB


class Events:
    """Callers ask only for events that are durable."""

    def __init__(self, store: RunReader) -> None:
        self._store = store

    async def between(self, resident: Resident, first: int, end: int) -> AsyncGenerator[HistoryEvent]:
        # Taken now, since the list is trimmed while the store is read.
        recent = _overlapping(resident.recent, first, end)
        if first < (boundary := min(recent[0].first, end) if recent else end):
            try:
                async with aclosing(self._store.events(resident.keys, first)) as stored:
                    async for event in stored:
                        yield event
                        if event.event_id + 1 == boundary:
                            break
                    else:
                        raise Unavailable("The run was moved or removed while its history was read.")
            except Damaged as fault:
                if resident.purged or not resident.is_current_copy:
                    raise Unavailable("The run was moved or removed while its history was read.") from None
                resident.note_damage(fault)
                raise
        for events in _events_in(recent, first, end):
            for event in events:
                yield event

    async def all(self, resident: Resident, first: int, end: int) -> list[HistoryEvent]:
        return [event async for event in self.between(resident, first, end)]

    async def fill(self, into: History, resident: Resident, first: int, end: int, most: int = PAGE_EVENTS) -> int:
        """Adds a page of events, and returns the id of the next."""
        into.SetInParent()
        end = min(end, first + most)
        recent = _overlapping(resident.recent, first, end)
        if recent and recent[0].first <= first and sum([len(each.body) for each in recent]) < PAGE_BYTES:
            for events in _events_in(recent, first, end):
                into.events.extend(events)
            return end
        room = PAGE_BYTES
        async with aclosing(self.between(resident, first, end)) as found:
            async for event in found:
                into.events.append(event)
                if (room := room - event.ByteSize()) <= 0:
                    return event.event_id + 1
        return end

    async def attach(self, resident: Resident, task: Dispatched) -> PollWorkflowTaskQueueResponse:
        response = task.response
        following = await self.fill(response.history, resident, task.first, task.end)
        if following < task.end:
            response.next_page_token = HistoryCursor(
                run_id=resident.run.run_id, next_event_id=following, end_event_id=task.end, unwritten=task.unwritten
            ).SerializeToString()
        elif task.unwritten:
            response.history.events.extend(task.unwritten)
        return response


def held_from(resident: Resident, first: int) -> list[HistoryEvent]:
    """The events from this one on that memory holds, durable or not."""
    run = resident.run
    sealed = [event for events in _events_in(resident.recent, first, run.next_event_id) for event in events]
    return sealed + [event for event in (run.record.events if run.record else ()) if event.event_id >= first]


def _overlapping(recent: list[Recent], first: int, end: int) -> list[Recent]:
    if len(recent) > 1:
        return recent[max(bisect.bisect(recent, (first + 1,)) - 1, 0) : bisect.bisect(recent, (end,))]
    return recent.copy()


def _events_in(recent: list[Recent], first: int, end: int) -> Iterator[list[HistoryEvent]]:
    for start, body in recent:
        yield Record.FromString(body).events[max(first - start, 0) : max(end - start, 0)]
