"""Replaces a closed run's many small records with a few compressed ones. The run is loadable after each batch."""

from collections.abc import AsyncIterator

from perdure_cluster.store.interface import Delete, Item, Put, Write
from perdure_controller.machine import record_format
from perdure_controller.storage import values
from perdure_controller.storage.layout import CHUNKS, STATE, RunKeys, state_name
from perdure_controller.storage.reader import RunReader
from perdure_protocol.limits import MIB

_PACK_BYTES = MIB // 4


async def pack_batches(store: RunReader, keys: RunKeys, snapshot_version: int) -> AsyncIterator[list[Write]]:
    group: list[Item] = []
    size, is_one_pack = 0, True
    async for item in store.event_items(keys, 1):
        is_plain = item.value.startswith(values.RECORD)
        if not is_plain or (group and size + len(item.value) > _PACK_BYTES):
            if group:
                yield _pack(group)
            group, size, is_one_pack = [], 0, False
        if is_plain:
            group.append(item)
            size += len(item.value)
    if group:
        writes = _pack(group)
        # A single pack loads as quickly as a snapshot, so the state records from before the close are deleted.
        closing = record_format.decode(group[-1].value[1:]).version
        if is_one_pack and snapshot_version < closing:
            writes += [Delete(base + STATE, base + state_name(closing)) for base in (keys.prefix, keys.prefix + CHUNKS)]
        yield writes


def _pack(group: list[Item]) -> list[Write]:
    packed: list[Write] = [Put(group[-1].key, values.pack(item.value[1:] for item in group))]
    return [*packed, Delete(group[0].key, group[-1].key)] if len(group) > 1 else packed
