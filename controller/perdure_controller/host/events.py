"""Reads a run's events a page at a time: from memory if they are recent, else from the store."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from temporalio.api.history.v1 import History, HistoryEvent
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueResponse

from perdure_controller.host.residents import Resident
from perdure_controller.machine.transfer import Dispatched
from perdure_controller.storage.loading import RunReader
from perdure_controller.storage.signing import Damaged
from perdure_protocol.errors import NotFound, Unavailable
from perdure_protocol.limits import MIB
from perdure_protocol.proto.records_pb2 import HistoryCursor

PAGE_EVENTS = 2000
# With a largest event on top, a page stays under the 4 MiB that gRPC clients take by default.
PAGE_BYTES = MIB


class Events:
    """Callers ask only for events that are durable, or that they will not show until they are."""

    def __init__(self, store: RunReader) -> None:
        self._store = store

    async def between(self, resident: Resident, first: int, end: int) -> AsyncGenerator[HistoryEvent]:
        # A copy, since the list is trimmed while the store is read.
        recent = resident.run.recent
        oldest = recent[0].event_id if recent else end
        in_memory = recent[max(first - oldest, 0) : max(end - oldest, 0)]
        if first < (boundary := min(oldest, end)):
            try:
                async with aclosing(self._store.events(resident.keys, first)) as stored:
                    async for event in stored:
                        yield event
                        if event.event_id + 1 == boundary:
                            break
                    else:
                        raise NotFound("The workflow's history has been deleted.")
            except Damaged as fault:
                if resident.purged or not resident.is_current_copy:
                    raise Unavailable("The run was moved or removed while its history was read.") from None
                resident.fault = fault
                raise
        for event in in_memory:
            yield event

    async def all(self, resident: Resident, first: int, end: int) -> list[HistoryEvent]:
        return [event async for event in self.between(resident, first, end)]

    async def fill(self, into: History, resident: Resident, first: int, end: int, most: int = PAGE_EVENTS) -> int:
        """Adds a page of events, and returns the id of the next."""
        into.SetInParent()
        end = min(end, first + most)
        recent = resident.run.recent
        if recent and resident.recent_bytes < PAGE_BYTES and (skip := first - recent[0].event_id) >= 0:
            into.events.extend(recent[skip : skip + end - first])
            return end
        room = PAGE_BYTES
        async with aclosing(self.between(resident, first, end)) as events:
            async for event in events:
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
        else:
            response.history.events.extend(task.unwritten)
        return response
