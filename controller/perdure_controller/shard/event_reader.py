"""Reads a run's events a page at a time: from memory if they are recent, else from the store."""

from collections.abc import AsyncGenerator, Iterable

from temporalio.api.history.v1 import History, HistoryEvent
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueResponse

from perdure_controller.machine import facts, record_format
from perdure_controller.machine.record_format import Record
from perdure_controller.machine.transfer import DispatchedTask
from perdure_controller.shard.cached_run import CachedRun, RecentRecord, count_up_to
from perdure_controller.shard.page_cache import EventBatch, PageCache
from perdure_controller.storage.reader import RunReader
from perdure_controller.storage.signatures import CorruptHistory
from perdure_protocol.errors import Unavailable
from perdure_protocol.proto.records_pb2 import HistoryCursor
from perdure_protocol.util.promise import Promise, as_promise, resolved

PAGE_EVENTS = 2000

_MOVED = "The run was moved or removed while its history was read."


class EventReader:
    """Ranges of event ids include `first` and exclude `end`. Callers must ask only for durable events."""

    def __init__(self, store: RunReader) -> None:
        self.store = store
        self.pages = PageCache()

    async def between(self, cached: CachedRun, first: int, end: int) -> AsyncGenerator[HistoryEvent]:
        while first < end:
            batch = await self.batch_from(cached, first, end)
            history = History()
            facts.render(batch.facts[first - batch.first : end - batch.first], first, history.events)
            for event in history.events:
                yield event
            first = batch.end

    async def all(self, cached: CachedRun, first: int, end: int) -> list[HistoryEvent]:
        return [event async for event in self.between(cached, first, end)]

    async def fill(self, into: History, cached: CachedRun, first: int, end: int, max_events: int = PAGE_EVENTS) -> int:
        """Adds a page of events, and returns the id of the next."""
        page_end = min(end, first + max_events)
        room = cached.run.tuning.history_page_bytes
        if self.fill_from_memory(into, cached, first, page_end):
            first = page_end
        while first < page_end and room > 0:
            batch = await self.batch_from(cached, first, page_end)
            count, room = _add(into, batch, range(first, min(page_end, batch.end)), room)
            first += count
            self._keep_or_discard_batch(cached, batch, has_more=first < min(batch.end, end))
        self._keep_or_release_run(cached, has_more=first < end)
        return first

    async def fill_reverse(self, into: History, cached: CachedRun, end: int, max_events: int) -> int:
        """Adds a page of the events before `end`, the latest first, and returns the id of the last that it added."""
        first, room = max(end - max_events, 1), cached.run.tuning.history_page_bytes
        while first < end and room > 0:
            batch = self._in_memory(cached, end - 1) or await self._read(
                cached, max(first, end - _events_per_page(cached)), end
            )
            count, room = _add(into, batch, reversed(range(max(first, batch.first), end)), room)
            end -= count
            self._keep_or_discard_batch(cached, batch, has_more=end > batch.first)
        self._keep_or_release_run(cached, has_more=end > 1)
        return end

    def response_with_history(self, cached: CachedRun, task: DispatchedTask) -> Promise[PollWorkflowTaskQueueResponse]:
        if self.fill_from_memory(task.response.history, cached, task.first, task.end):
            task.response.history.events.extend(task.transient_events)
            return resolved(task.response)
        return as_promise(self._response_with_first_page(cached, task))

    def fill_from_memory(self, into: History, cached: CachedRun, first: int, end: int) -> bool:
        """Adds the events, durable or not, if memory holds them all and they fit in one page."""
        into.SetInParent()
        run = cached.run
        finished_end = run.record.first_event_id if run.record else run.next_event_id
        recent = _overlapping(cached.recent, first, end) if first < finished_end else []
        if first < min(end, finished_end) and not (recent and recent[0].first <= first):
            return False
        if end - first > PAGE_EVENTS or sum([len(each.body) for each in recent]) >= run.tuning.history_page_bytes:
            return False
        _render(recent, run.record, into, first, end)
        return True

    async def _response_with_first_page(self, cached: CachedRun, task: DispatchedTask) -> PollWorkflowTaskQueueResponse:
        response = task.response
        following = await self.fill(response.history, cached, task.first, task.end)
        if following < task.end:
            response.next_page_token = HistoryCursor(
                run_id=cached.run.run_id,
                next_event_id=following,
                end_event_id=task.end,
                transient_events=task.transient_events,
            ).SerializeToString()
        elif task.transient_events:
            response.history.events.extend(task.transient_events)
        return response

    def _keep_or_discard_batch(self, cached: CachedRun, batch: EventBatch, *, has_more: bool) -> None:
        if has_more:
            self.pages.keep(cached, batch)
        else:
            self.pages.discard(cached, batch)

    def _keep_or_release_run(self, cached: CachedRun, *, has_more: bool) -> None:
        if has_more:
            self.pages.keep(cached)
        else:
            self.pages.finish(cached)

    async def batch_from(self, cached: CachedRun, first: int, end: int) -> EventBatch:
        """Whole records, one of which holds the event `first`."""
        if batch := self._in_memory(cached, first):
            return batch
        stored_end = cached.recent[0].first if cached.recent else end
        return await self._read(cached, first, min(end, stored_end, first + _events_per_page(cached)))

    def _in_memory(self, cached: CachedRun, event_id: int) -> EventBatch | None:
        if batch := self.pages.find(cached, event_id):
            return batch
        if not cached.recent or event_id < cached.recent[0].first:
            return None
        (holder,) = _overlapping(cached.recent, event_id, event_id + 1)
        record = record_format.decode(holder.body)
        batch = EventBatch(holder.first, record.facts, record.items, len(holder.body))
        # Otherwise a caller that asks for an event in the open record would loop for ever, without yielding.
        if event_id >= batch.end:
            raise Unavailable(f"Event {event_id} is not durable yet.")
        return batch

    async def _read(self, cached: CachedRun, first: int, end: int) -> EventBatch:
        try:
            found = await self.store.records_between(cached.keys, first, end)
        except CorruptHistory as corruption:
            if cached.purged or not cached.is_still_cached:
                raise Unavailable(_MOVED) from None
            cached.mark_corrupt(corruption)
            raise
        if not found or found[-1].record.next_event_id < end:
            raise Unavailable(_MOVED)
        stored_facts = [fact for each in found for fact in each.record.facts]
        items = [items for each in found for items in each.record.items]
        return EventBatch(found[0].record.first_event_id, stored_facts, items, sum(len(each.body) for each in found))


def _events_per_page(cached: CachedRun) -> int:
    """An estimate from the run's average event size, since the store limits a read by keys and not by bytes."""
    run = cached.run
    return max(run.tuning.history_page_bytes * run.next_event_id // max(run.history_bytes, 1), 1)


def _add(into: History, batch: EventBatch, event_ids: Iterable[int], room: int) -> tuple[int, int]:
    """Stops after the event that uses up the room. Returns how many it added, and the room that is left."""
    count, events = 0, into.events
    for event_id in event_ids:
        count += 1
        room -= facts.render_one(batch.facts[event_id - batch.first], event_id, events.add()).ByteSize()
        if room <= 0:
            break
    return count, room


def cached_events_from(cached: CachedRun, first: int) -> list[HistoryEvent]:
    """The events from this one on that memory holds, durable or not."""
    history = History()
    _render(cached.recent, cached.run.record, history, first, cached.run.next_event_id)
    return history.events[:]


def _overlapping(recent: list[RecentRecord], first: int, end: int) -> list[RecentRecord]:
    if len(recent) > 1:
        return recent[max(count_up_to(recent, first) - 1, 0) : count_up_to(recent, end - 1)]
    return recent.copy()


def _render(recent: list[RecentRecord], open_record: Record | None, into: History, first: int, end: int) -> None:
    events = into.events
    for each in recent:
        record_format.decode(each.body).render(events, first, end)
    if open_record is not None:
        open_record.render(events, first, end)
