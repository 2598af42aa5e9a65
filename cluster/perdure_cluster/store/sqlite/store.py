"""The Store interface on SQLite: runs the blocking `Database` on an executor, and publishes its changes."""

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
    """A ballast file, deleted when the disk is full: even a deletion or an open needs room in the write-ahead log."""
    return path.with_name(f"{path.name}-reserve")


class SqliteStore:
    """In memory if there is no path. With no executor it runs on the event loop, so a simulation is deterministic."""

    def __init__(self, path: Path | None, executor: Executor | None) -> None:
        self.written_bytes = 0
        self._path = path
        self._spend_reserve()
        self._database = Database(path)
        self._executor = executor
        self._feed = ChangeFeed(self._database.revision)
        self._lock = threading.Lock()
        self._closed = False

    async def commit(self, writes: Sequence[Write], guards: Sequence[Guard] = ()) -> int:
        self.written_bytes += check_size(writes, guards)
        return await self._submit_write(self._database.commit, tuple(writes), tuple(guards))

    async def read(self, ranges: Sequence[Range]) -> list[Page]:
        if len(ranges) > BATCH_OPERATIONS:
            raise InvalidArgument(f"A read has {len(ranges)} ranges; the limit is {BATCH_OPERATIONS}.")
        return await self._submit(self._database.read, ranges)

    async def lease(self, seconds: int) -> Lease:
        id = await self._submit_write(self._database.grant)
        return _Lease(id, lambda: self._submit_write(self._database.revoke, id))

    def watch(self, prefix: bytes, after_revision: int) -> AsyncIterator[list[Change]]:
        return self._feed.watch(prefix, after_revision)

    async def sizes(self) -> tuple[int, int]:
        """The bytes that hold data, and those of the whole database."""
        return await self._submit(self._database.sizes)

    async def close(self) -> None:
        self._feed.close()
        with contextlib.suppress(StoreUnavailable):
            await self._submit(self._close)

    def _spend_reserve(self) -> None:
        if self._path:
            # If the directory is unusable, opening the database reports that.
            with contextlib.suppress(OSError):
                reserve_path(self._path).unlink()

    def _close(self) -> None:
        self._closed = True
        self._database.close()

    def _submit_write(self, work: Callable[..., Result], *args: Any) -> Awaitable[Result]:
        outcome = self._submit(work, *args)
        outcome.add_done_callback(self._publish)
        # Watchers must see a commit even if its caller is cancelled.
        return asyncio.shield(outcome)

    def _publish(self, _: object) -> None:
        while self._database.committed:
            self._feed.publish(self._database.committed.popleft())

    def _submit(self, work: Callable[..., Result], *args: Any) -> asyncio.Future[Result]:
        if self._executor is None:
            return asyncio.create_task(self._inline(work, args))
        return asyncio.get_running_loop().run_in_executor(self._executor, self._run_locked, work, args)

    async def _inline(self, work: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        return self._run_locked(work, args)

    def _run_locked(self, work: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        with self._lock:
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
    """Never expires, since no other process shares the store. It lasts until it is revoked or the store reopens."""

    def __init__(self, id: int, revoke: Callable[[], Awaitable[None]]) -> None:
        self.id = id
        self._revoke = revoke
        self._gone = asyncio.Event()

    async def expired(self) -> None:
        await self._gone.wait()

    async def revoke(self) -> None:
        await self._revoke()
        self._gone.set()
