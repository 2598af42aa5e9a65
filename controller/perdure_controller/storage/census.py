"""Measures what each namespace keeps in one shard, by reading the shard's keys."""

from collections import Counter
from typing import NamedTuple

from perdure_cluster.keys import SUMMARIES, decode_segment, shard_prefix
from perdure_cluster.store.interface import Range, prefix_range
from perdure_cluster.store.reader import BatchedReader
from perdure_controller.storage.layout import CLOSED

# What etcd stores with each key and value: its revisions, and the header of its place in a page.
KEY_OVERHEAD_BYTES = 50
# A run that is not active has an entry in an index outside its shard, with its path and a time.
_INDEX_ENTRY_BYTES = len(CLOSED) + 32 + KEY_OVERHEAD_BYTES
# Which segment of a key names the namespace, by the key's first segment in the shard.
_NAMESPACE_SEGMENT = {b"runs": 1, b"ids": 1, b"receipts": 1, b"active": 1, b"due": 2, b"schedules": 2}


class Census(NamedTuple):
    by_namespace: Counter[str]
    keys: int


async def take_census(reader: BatchedReader, shard: int) -> Census:
    prefix = shard_prefix(shard)
    sizes = Counter[bytes]()
    keys, last_path = 0, b""
    async for items in reader.scan(prefix_range(prefix)):
        keys += len(items)
        summaries: list[tuple[bytes, Range]] = []
        for key, value, _ in items:
            segments = key[len(prefix) :].split(b"/", 4)
            if not (position := _NAMESPACE_SEGMENT.get(segments[0])):
                continue
            namespace = segments[position]
            sizes[namespace] += len(key) + len(value) + KEY_OVERHEAD_BYTES
            if segments[0] == b"runs" and (path := b"/".join(segments[1:4])) != last_path:
                last_path = path
                sizes[namespace] += len(namespace) + len(path) + _INDEX_ENTRY_BYTES
                summaries.append((namespace, Range(SUMMARIES + path)))
        if summaries:
            pages = await reader.read(*(summary for _, summary in summaries))
            for (namespace, _), page in zip(summaries, pages, strict=True):
                sizes[namespace] += sum(len(key) + len(value) + KEY_OVERHEAD_BYTES for key, value, _ in page.items)
    return Census(Counter({decode_segment(namespace): size for namespace, size in sizes.items()}), keys)


async def count_keys(reader: BatchedReader, shards: list[int]) -> dict[int, int]:
    pages = await reader.read(*(prefix_range(shard_prefix(shard), 1) for shard in shards)) if shards else []
    return {shard: page.total for shard, page in zip(shards, pages, strict=True)}
