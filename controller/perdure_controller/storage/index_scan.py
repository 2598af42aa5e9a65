"""Skip-scans an index: finds the first key of each group, with one read for each."""

from collections.abc import AsyncIterator

from perdure_cluster.store.interface import Item, Range, prefix_end
from perdure_cluster.store.reader import BatchedReader


def group_of(key: bytes, prefix: bytes, depth: int) -> bytes:
    """The prefix and the next `depth` segments of the key."""
    return prefix + b"".join(name + b"/" for name in key[len(prefix) :].split(b"/", depth)[:depth])


async def first_of_each(reader: BatchedReader, prefix: bytes, depth: int) -> AsyncIterator[Item]:
    start = prefix
    while True:
        (page,) = await reader.read(Range(start, prefix_end(prefix), 1))
        if not page.items:
            return
        yield page.items[0]
        start = prefix_end(group_of(page.items[0].key, prefix, depth))
