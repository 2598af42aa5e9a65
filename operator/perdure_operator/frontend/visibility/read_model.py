"""Keeps the index up with the store, and keeps its work off the event loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from perdure_cluster import keys
from perdure_cluster.store.interface import Change, Store
from perdure_cluster.store.list_watch import list_and_watch
from perdure_operator.frontend.visibility.index import IndexReader, VisibilityIndex
from perdure_operator.frontend.visibility.query_pool import QueryPool
from perdure_protocol.errors import Unavailable
from perdure_protocol.util.background import Background, run_forever

Result = TypeVar("Result")

_Batch = dict[bytes, tuple[str, bytes] | None]
_BATCH_RUNS = 500
_GATHERING_SECONDS = 1


class ReadModel:
    """Follows the runs' summaries from the moment that it is made."""

    def __init__(self, store: Store, queries: QueryPool) -> None:
        self._queries = queries
        self._executor = queries.executor
        self._index = VisibilityIndex(in_memory=False)
        self._index_lock = threading.Lock()
        self._steps: deque[_Batch | Callable[[VisibilityIndex], None]] = deque()
        self._has_steps = asyncio.Event()
        self._idle = asyncio.Event()
        self._hurry = asyncio.Event()
        self._stepped = asyncio.Event()
        self._taken = 0
        self._under_way: object = None
        # Set once the index is whole, or has failed.
        self._answerable = asyncio.Event()
        self._built = False
        self._failure: Exception | None = None
        self._background = Background()
        self._background.spawn(list_and_watch(store, keys.SUMMARIES, self, pace=self._caught_up))
        self._background.spawn(run_forever(self._take_step, 0))

    async def query(self, read: Callable[[IndexReader], Result]) -> Result:
        await self._answerable.wait()
        await self._take_gathered()
        if self._failure:
            raise Unavailable(f"The index of runs cannot be kept current: {self._failure}.")

        def query(should_stop: Callable[[], bool]) -> Result:
            with self._index.reader(should_stop) as reader:
                return read(reader)

        return await self._queries.run(query)

    async def close(self) -> None:
        await self._background.close()
        await self._perform(VisibilityIndex.close)

    def reset(self) -> None:
        self._add(VisibilityIndex.begin_listing)

    def changed(self, changes: list[Change]) -> None:
        batch = self._steps[-1] if self._steps and self._steps[-1] is not self._under_way else None
        previous = 0
        for key, summary, revision in changes:
            # A commit stays whole, so that no query finds a run that has continued as new without its successor.
            if not isinstance(batch, dict) or (len(batch) >= _BATCH_RUNS and revision != previous):
                self._add(batch := {})
            previous = revision
            namespace = keys.decode_segment(key[len(keys.SUMMARIES) :].partition(b"/")[0])
            batch[key] = None if summary is None else (namespace, summary)

    def synced(self, revision: int) -> None:
        self._add(VisibilityIndex.end_listing)

    async def _caught_up(self) -> None:
        await self._idle.wait()

    async def _take_gathered(self) -> None:
        """Waits for the steps that have come so far, and not for those that keep coming."""
        wanted = self._taken + len(self._steps)
        while self._taken < wanted and not self._failure:
            self._hurry.set()
            await self._stepped.wait()

    def _add(self, step: _Batch | Callable[[VisibilityIndex], None]) -> None:
        self._steps.append(step)
        if len(self._steps) > 1 or not self._built:
            self._hurry.set()
        self._has_steps.set()
        self._idle.clear()

    async def _take_step(self) -> None:
        await self._has_steps.wait()
        # A run costs far less in a large batch, and until someone asks there is no haste.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GATHERING_SECONDS):
                await self._hurry.wait()
        step = self._under_way = self._steps[0]
        try:
            await self._perform(lambda index: index.apply(step) if isinstance(step, dict) else step(index))
        except Exception as error:
            # A full disk, most likely. The step is tried again; until then, refusing beats a stale answer.
            self._failure = error
            self._answerable.set()
            raise
        finally:
            self._stepped.set()
            self._stepped.clear()
        self._steps.popleft()
        self._taken += 1
        self._failure = None
        self._built |= step is VisibilityIndex.end_listing
        if self._built:
            self._answerable.set()
        else:
            self._answerable.clear()
        if not self._steps:
            self._has_steps.clear()
            self._hurry.clear()
            self._idle.set()

    async def _perform(self, work: Callable[[VisibilityIndex], Result]) -> Result:
        def alone() -> Result:
            with self._index_lock:
                return work(self._index)

        if self._executor is None:
            return alone()
        return await asyncio.get_running_loop().run_in_executor(self._executor, alone)
