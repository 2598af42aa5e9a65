"""Runs index queries concurrently, each on its own thread and with a limit on its CPU time."""

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

from perdure_operator.frontend.visibility.syntax import invalid
from perdure_protocol.errors import Unavailable

Result = TypeVar("Result")
# A query takes a function that says when SQLite should interrupt it. It may be run twice.
Query = Callable[[Callable[[], bool]], Result]

# Both are CPU time, so that whether a query is refused does not depend on what else the machine is doing.
MAX_QUERY_SECONDS = 10
_QUICK_SECONDS = 0.1
MAX_SLOW_QUERIES = 4
_MAX_QUICK_QUERIES = 4
# The extra thread keeps the index current.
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
            with contextlib.suppress(TimeoutError):
                async with self._quick_slots:
                    return await self._attempt(query, _QUICK_SECONDS)
        try:
            async with self._slow_slots:
                return await self._attempt(query, MAX_QUERY_SECONDS)
        except TimeoutError:
            raise invalid(
                f"it takes longer than the limit of {MAX_QUERY_SECONDS} seconds; "
                "use fewer conditions, or narrow it by StartTime or WorkflowType"
            ) from None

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
                    raise TimeoutError from None
                raise Unavailable("The query was interrupted to compact the index. Send it again.") from None

        if self.executor is None:
            return work()
        try:
            return await asyncio.get_running_loop().run_in_executor(self.executor, work)
        finally:
            abandoned.set()
