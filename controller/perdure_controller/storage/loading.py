"""Reading a run, or some of its events, from the store."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from temporalio.api.history.v1 import HistoryEvent

from perdure_cluster.reader import BatchedReader
from perdure_cluster.store import Range, prefix_end, under
from perdure_controller.machine import records
from perdure_controller.machine.state import Run
from perdure_controller.storage.layout import EVENTS, STATE, RunKeys, RunName, events_name
from perdure_controller.storage.values import read_record
from perdure_protocol.proto.records_pb2 import Record

_FIRST_READ_RECORDS = 16


class Loaded(NamedTuple):
    run: Run
    active: bool
    # The last one, or an empty record.
    snapshot: Record


async def load_run(reader: BatchedReader, keys: RunKeys, name: RunName) -> Loaded | None:
    state, active = await reader.read(under(keys.prefix + STATE), Range(keys.active))
    found = [await read_record(reader, item.value) for item in state.items]
    snapshot = found[0][0] if found and found[0][0].HasField("snapshot") else Record()
    found += [record async for record in _event_records(reader, keys, snapshot.snapshot.next_event_id)]
    if not found:
        return None
    run = Run(*name)
    records.restore(run, sorted(found, key=lambda sized: sized[0].version))
    return Loaded(run, bool(active.items), snapshot)


async def stored_events(reader: BatchedReader, keys: RunKeys, first: int) -> AsyncGenerator[HistoryEvent]:
    async with aclosing(_event_records(reader, keys, first)) as found:
        async for record, _ in found:
            for event in record.events[max(first - record.events[0].event_id, 0) :]:
                yield event


async def _event_records(reader: BatchedReader, keys: RunKeys, first: int) -> AsyncGenerator[tuple[Record, int]]:
    end = prefix_end(keys.prefix + EVENTS)
    (page,) = await reader.read(Range(keys.prefix + events_name(first), end, _FIRST_READ_RECORDS))
    for item in page.items:
        yield await read_record(reader, item.value)
    if page.total > len(page.items):
        async for items in reader.scan(Range(page.items[-1].key + b"\0", end)):
            for item in items:
                yield await read_record(reader, item.value)
