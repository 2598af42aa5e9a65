"""Replaces a closed run's many small values with a few compressed ones. The run is loadable after each batch."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from perdure_cluster.store.interface import Delete, Put, Write
from perdure_controller.machine import record_format
from perdure_controller.storage import values
from perdure_controller.storage.layout import CHUNKS, STATE, RunKeys, state_name
from perdure_controller.storage.reader import RunReader
from perdure_protocol.limits import MIB

_PACK_BYTES = MIB // 4


class _Value(NamedTuple):
    key: bytes
    bodies: list[bytes]
    is_pack: bool


async def pack_batches(store: RunReader, keys: RunKeys, snapshot_version: int) -> AsyncIterator[list[Write]]:
    group: list[_Value] = []
    size, is_one_pack = 0, True
    async for item in store.event_items(keys, 1):
        bodies = values.inline_records(item.value)
        item_bytes = sum(map(len, bodies))
        if not bodies or (group and size + item_bytes > _PACK_BYTES):
            if group:
                yield _pack(group)
            group, size, is_one_pack = [], 0, False
        if bodies:
            group.append(_Value(item.key, bodies, item.value.startswith(values.PACK)))
            size += item_bytes
    if group:
        writes = _pack(group)
        # A single pack loads as quickly as a snapshot, so the state records from before the close are deleted.
        closing = record_format.decode(group[-1].bodies[-1]).version
        if is_one_pack and snapshot_version < closing:
            writes += [Delete(base + STATE, base + state_name(closing)) for base in (keys.prefix, keys.prefix + CHUNKS)]
        yield writes


def _pack(group: list[_Value]) -> list[Write]:
    if len(group) == 1 and group[0].is_pack:
        return []
    packed: list[Write] = [Put(group[-1].key, values.pack(body for each in group for body in each.bodies))]
    return [*packed, Delete(group[0].key, group[-1].key)] if len(group) > 1 else packed
