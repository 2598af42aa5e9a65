"""The store's operations on a database that blocks."""

import asyncio
import contextlib
import sqlite3
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, TypeVar

from perdure_cluster.store.interface import (
    BATCH_OPERATIONS,
    Change,
    Guard,
    Lease,
    Page,
    Range,
    StoreFull,
    StoreUnavailable,
    Write,
    check_size,
)
from perdure_cluster.store.sqlite.change_feed import ChangeFeed
from perdure_cluster.store.sqlite.database import Database
from perdure_protocol.errors import InvalidArgument

Result = TypeVar("Result")


def reserve_path(path: Path) -> Path:
    """A file that only takes up space. Even a deletion needs room in the write-ahead log, and so does opening."""
    return path.with_name(f"{path.name}-reserve")


class SqliteStore:
    """With no path it is in memory. With no executor it works on the event loop, so that a simulation repeats."""

    def __init__(self, path: Path | None, executor: Executor | None) -> None:
        self.written_bytes = 0
        self._path = path
        self._spend_reserve()
        self._database = Database(path)
        self._executor = executor
        self._feed = ChangeFeed(self._database.revision)
        self._one_at_a_time = threading.Lock()
        self._closed = False

    async def commit(self, writes: Sequence[Write], guards: Sequence[Guard] = ()) -> int:
        self.written_bytes += check_size(writes, guards)
        return await self._change(self._database.commit, tuple(writes), tuple(guards))

    async def read(self, ranges: Sequence[Range]) -> list[Page]:
        if len(ranges) > BATCH_OPERATIONS:
            raise InvalidArgument(f"A read has {len(ranges)} ranges; the limit is {BATCH_OPERATIONS}.")
        return await self._start(self._database.read, ranges)

    async def lease(self, seconds: int) -> Lease:
        id = await self._change(self._database.grant)
        return _Lease(id, lambda: self._change(self._database.revoke, id))

    def watch(self, prefix: bytes, after_revision: int) -> AsyncIterator[list[Change]]:
        return self._feed.watch(prefix, after_revision)

    async def sizes(self) -> tuple[int, int]:
        """The bytes that hold data, and those of the whole database."""
        return await self._start(self._database.sizes)

    async def close(self) -> None:
        self._feed.close()
        with contextlib.suppress(StoreUnavailable):
            await self._start(self._close)

    def _spend_reserve(self) -> None:
        if self._path:
            # If the directory is of no use, opening the database says so.
            with contextlib.suppress(OSError):
                reserve_path(self._path).unlink()

    def _close(self) -> None:
        self._closed = True
        self._database.close()

    def _change(self, work: Callable[..., Result], *args: Any) -> Awaitable[Result]:
        outcome = self._start(work, *args)
        outcome.add_done_callback(self._publish)
        # Watchers must hear of a commit even if its caller has gone.
        return asyncio.shield(outcome)

    def _publish(self, _: object) -> None:
        while self._database.committed:
            self._feed.publish(self._database.committed.popleft())

    def _start(self, work: Callable[..., Result], *args: Any) -> asyncio.Future[Result]:
        if self._executor is None:
            return asyncio.create_task(self._inline(work, args))
        return asyncio.get_running_loop().run_in_executor(self._executor, self._perform, work, args)

    async def _inline(self, work: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        return self._perform(work, args)

    def _perform(self, work: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        with self._one_at_a_time:
            if self._closed:
                raise StoreUnavailable("The store is closed.")
            try:
                return work(*args)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                    raise StoreUnavailable(f"SQLite: {error}") from None
                self._spend_reserve()
                raise StoreFull(f"SQLite: {error}") from None


class _Lease:
    """No other process can be waiting for this one to die, so it lasts until it is revoked or the store reopens."""

    def __init__(self, id: int, revoke: Callable[[], Awaitable[None]]) -> None:
        self.id = id
        self._revoke = revoke
        self._gone = asyncio.Event()

    async def expired(self) -> None:
        await self._gone.wait()

    async def revoke(self) -> None:
        await self._revoke()
        self._gone.set()
