"""Runs SQLite's searches concurrently, each on its own thread and with a limit on its CPU time."""

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

from perdure_cluster.database.interface import MAX_SEARCH_SECONDS, SearchTimeout
from perdure_protocol.errors import Unavailable

Result = TypeVar("Result")
# A query takes a function that says when SQLite should interrupt it. It may be run twice.
Query = Callable[[Callable[[], bool]], Result]

# The limits are of CPU time, so that whether a query is refused does not depend on what else the machine is doing.
_QUICK_SECONDS = 0.1
MAX_SLOW_QUERIES = 4
_MAX_QUICK_QUERIES = 4
# The extra thread is for the database's writes and quick reads.
THREADS = MAX_SLOW_QUERIES + _MAX_QUICK_QUERIES + 1


class QueryPool:
    def __init__(self, executor: Executor | None) -> None:
        """The executor needs THREADS threads. A query can hold one for seconds, so do not share the store's."""
        self.executor = executor
        self._slow_slots = asyncio.Semaphore(MAX_SLOW_QUERIES)
        self._quick_slots = asyncio.Semaphore(_MAX_QUICK_QUERIES)

    async def run(self, query: Query[Result]) -> Result:
        """While every slot for slow queries is taken, a query waits for one only after it has proved slow."""
        if self._slow_slots.locked():
            with contextlib.suppress(SearchTimeout):
                async with self._quick_slots:
                    return await self._attempt(query, _QUICK_SECONDS)
        async with self._slow_slots:
            return await self._attempt(query, MAX_SEARCH_SECONDS)

    async def _attempt(self, query: Query[Result], seconds: float) -> Result:
        abandoned = threading.Event()

        def work() -> Result:
            ends = time.thread_time() + seconds
            try:
                return query(lambda: abandoned.is_set() or time.thread_time() > ends)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_INTERRUPT:
                    raise
                if time.thread_time() > ends:
                    raise SearchTimeout from None
                raise Unavailable("The query was interrupted to compact the index. Send it again.") from None

        if self.executor is None:
            return work()
        try:
            return await asyncio.get_running_loop().run_in_executor(self.executor, work)
        finally:
            abandoned.set()
