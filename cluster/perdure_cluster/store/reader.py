"""Batches concurrent small reads into few store requests, and splits a large read into pages."""

import asyncio
import itertools
from collections.abc import AsyncIterator

from perdure_cluster.store.interface import BATCH_OPERATIONS, Item, Page, Range, Store
from perdure_protocol.util.background import Background

_FIRST_PAGE_ITEMS = 64
_MAX_PAGE_ITEMS = 8192
_PAGE_BYTES = 4 << 20


class _Request:
    def __init__(self) -> None:
        self.ranges: list[Range] = []
        # Each caller's future, and its slice of `ranges`.
        self.callers: list[tuple[asyncio.Future[list[Page]], int, int]] = []


class BatchedReader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsent: list[_Request] = []
        self._sending = False
        self._background = Background()

    async def read(self, *ranges: Range) -> list[Page]:
        """Sees every commit acknowledged before the call. Up to BATCH_OPERATIONS ranges are read at one revision."""
        if len(ranges) > BATCH_OPERATIONS:
            starts = range(0, len(ranges), BATCH_OPERATIONS)
            parts = await asyncio.gather(*(self.read(*ranges[start : start + BATCH_OPERATIONS]) for start in starts))
            return list(itertools.chain.from_iterable(parts))
        if not self._unsent or len(self._unsent[-1].ranges) + len(ranges) > BATCH_OPERATIONS:
            self._unsent.append(_Request())
        request = self._unsent[-1]
        answer: asyncio.Future[list[Page]] = asyncio.get_running_loop().create_future()
        start = len(request.ranges)
        request.ranges += ranges
        request.callers.append((answer, start, len(request.ranges)))
        if not self._sending:
            self._sending = True
            self._background.spawn(self._send_all())
        return await answer

    async def scan(self, range_: Range) -> AsyncIterator[list[Item]]:
        """Yields the range's items in key order, up to its limit. Each page is read at its own revision."""
        async for page in read_pages(self._store, range_):
            if page.items:
                yield page.items

    async def _send_all(self) -> None:
        try:
            while self._unsent:
                requests, self._unsent = self._unsent, []
                if len(requests) == 1:
                    await self._send(requests[0])
                else:
                    await asyncio.gather(*map(self._send, requests))
        finally:
            self._sending = False

    async def _send(self, request: _Request) -> None:
        try:
            found = await self._store.read(request.ranges)
            for answer, start, end in request.callers:
                if not answer.done():
                    answer.set_result(found[start:end])
        except Exception as error:
            for answer, _, _ in request.callers:
                if not answer.done():
                    answer.set_exception(error)
        except asyncio.CancelledError:
            for answer, _, _ in request.callers:
                answer.cancel()
            raise


async def read_pages(store: Store, range_: Range) -> AsyncIterator[Page]:
    """Yields at least one page. Pages grow while items are small, since each read counts all the remaining keys."""
    key, end, limit = range_
    size = _FIRST_PAGE_ITEMS
    taken = 0
    while True:
        (page,) = await store.read([Range(key, end, min(size, limit - taken) if limit else size)])
        count = len(page.items)
        taken += count
        if count == page.total or taken == limit:
            yield page
            return
        key = page.items[-1].key + b"\0"
        page_bytes = sum([len(item.key) + len(item.value) for item in page.items])
        size = max(1, min(size * 8, _MAX_PAGE_ITEMS, _PAGE_BYTES * count // page_bytes))
        yield page
