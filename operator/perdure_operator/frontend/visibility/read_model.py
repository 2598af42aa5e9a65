"""Keeps the index current with the summaries in the store, and runs its work off the event loop."""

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
    """Lists and watches the runs' summaries. Each queued step is a batch of changes, or a relist's start or end."""

    def __init__(self, store: Store, queries: QueryPool) -> None:
        self._queries = queries
        self._executor = queries.executor
        self._index = VisibilityIndex(in_memory=False)
        self._index_lock = threading.Lock()
        self._steps: deque[_Batch | Callable[[VisibilityIndex], None]] = deque()
        self._has_steps = asyncio.Event()
        self._idle = asyncio.Event()
        self._flush = asyncio.Event()
        self._step_ended = asyncio.Event()
        self._applied = 0
        self._current_step: object = None
        # Set once the index is complete, or has failed.
        self._ready = asyncio.Event()
        self._built = False
        self._failure: Exception | None = None
        self._background = Background()
        self._background.spawn(list_and_watch(store, keys.SUMMARIES, self, pace=self._caught_up))
        self._background.spawn(run_forever(self._apply_step, 0))

    async def query(self, read: Callable[[IndexReader], Result]) -> Result:
        await self._ready.wait()
        await self._apply_queued()
        if self._failure:
            raise Unavailable(f"The index of runs cannot be kept current: {self._failure}.")

        def query(should_stop: Callable[[], bool]) -> Result:
            with self._index.reader(should_stop) as reader:
                return read(reader)

        return await self._queries.run(query)

    async def close(self) -> None:
        await self._background.close()
        await self._on_index(VisibilityIndex.close)

    def reset(self) -> None:
        self._add(VisibilityIndex.begin_listing)

    def changed(self, changes: list[Change]) -> None:
        batch = self._steps[-1] if self._steps and self._steps[-1] is not self._current_step else None
        previous = 0
        for key, summary, revision in changes:
            # A commit stays whole, so that no query finds a run that has continued as new without its successor.
            if not isinstance(batch, dict) or (len(batch) >= _BATCH_RUNS and revision != previous):
                batch = {}
                self._add(batch)
            previous = revision
            namespace = keys.decode_segment(key[len(keys.SUMMARIES) :].partition(b"/")[0])
            batch[key] = None if summary is None else (namespace, summary)

    def synced(self, revision: int) -> None:
        self._add(VisibilityIndex.end_listing)

    async def _caught_up(self) -> None:
        await self._idle.wait()

    async def _apply_queued(self) -> None:
        """Waits until the steps that are queued now are applied, but not for later ones."""
        wanted = self._applied + len(self._steps)
        while self._applied < wanted and not self._failure:
            self._flush.set()
            await self._step_ended.wait()

    def _add(self, step: _Batch | Callable[[VisibilityIndex], None]) -> None:
        self._steps.append(step)
        if len(self._steps) > 1 or not self._built:
            self._flush.set()
        self._has_steps.set()
        self._idle.clear()

    async def _apply_step(self) -> None:
        await self._has_steps.wait()
        # A large batch costs far less for each run, so gather changes unless a query is waiting.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GATHERING_SECONDS):
                await self._flush.wait()
        step = self._current_step = self._steps[0]
        try:
            await self._on_index(lambda index: index.apply(step) if isinstance(step, dict) else step(index))
        except Exception as error:
            # A full disk, most likely. The step is retried. Until then, queries fail instead of reading stale data.
            self._failure = error
            self._ready.set()
            raise
        finally:
            self._step_ended.set()
            self._step_ended.clear()
        self._steps.popleft()
        self._applied += 1
        self._failure = None
        if step is VisibilityIndex.end_listing:
            self._built = True
        if self._built:
            self._ready.set()
        else:
            self._ready.clear()
        if not self._steps:
            self._has_steps.clear()
            self._flush.clear()
            self._idle.set()

    async def _on_index(self, work: Callable[[VisibilityIndex], Result]) -> Result:
        def locked() -> Result:
            with self._index_lock:
                return work(self._index)

        if self._executor is None:
            return locked()
        return await asyncio.get_running_loop().run_in_executor(self._executor, locked)
