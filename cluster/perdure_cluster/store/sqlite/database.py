"""Keys with revisions in one SQLite table. Every method blocks, and none is thread-safe."""

import sqlite3
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from perdure_cluster.store.interface import Change, Delete, Guard, GuardFailed, Item, Page, Put, Range, Write
from perdure_protocol.errors import FailedPrecondition, InvalidArgument

_OPEN = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA cache_size = -32000;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS items (
    key BLOB PRIMARY KEY, revision INTEGER NOT NULL, lease INTEGER NOT NULL, value BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS leased ON items (lease) WHERE lease != 0;
CREATE TABLE IF NOT EXISTS head (id INTEGER PRIMARY KEY, revision INTEGER NOT NULL);
INSERT INTO head VALUES (0, 1) ON CONFLICT (id) DO UPDATE SET revision = revision + 1;
DELETE FROM items WHERE lease != 0;
COMMIT;
"""
_PUT = """
INSERT INTO items (key, value, lease, revision) VALUES (?, ?, ?, ?)
ON CONFLICT (key) DO UPDATE SET value = excluded.value, lease = excluded.lease, revision = excluded.revision
"""
_WITHIN = "FROM items WHERE key >= ? AND key < ?"


class Database:
    def __init__(self, path: Path | None) -> None:
        self._connection = _connect(path)
        self._execute = self._connection.execute
        self.revision: int = self._execute("SELECT revision FROM head").fetchone()[0]
        # The changes of each commit, oldest first, until the store publishes them to the change feed.
        self.committed: deque[list[Change]] = deque()
        self._leases: set[int] = set()

    def commit(self, writes: Sequence[Write], guards: Sequence[Guard]) -> int:
        puts = [write for write in writes if isinstance(write, Put)]
        deletes = [write for write in writes if isinstance(write, Delete)]
        _refuse_overlap(puts, deletes)
        for key, expected in guards:
            (actual,) = self._execute("SELECT revision FROM items WHERE key = ?", (key,)).fetchone() or (0,)
            if actual != expected:
                raise GuardFailed("A guarded key has changed.")
        if any(put.lease and put.lease not in self._leases for put in puts):
            raise GuardFailed("The lease is gone.")
        deleted = {
            key: None for each in deletes for (key,) in self._execute(f"SELECT key {_WITHIN}", _bounds(each)).fetchall()
        }
        if puts or deleted:
            self._apply(puts, list(deleted))
        return self.revision

    def read(self, ranges: Sequence[Range]) -> list[Page]:
        pages = []
        for each in ranges:
            bounds = _bounds(each)
            rows = self._execute(
                f"SELECT key, value, revision {_WITHIN} ORDER BY key LIMIT ?", (*bounds, each.limit or -1)
            )
            items = list(map(Item._make, rows))
            total = len(items)
            if each.limit and total == each.limit:
                (total,) = self._execute(f"SELECT count(*) {_WITHIN}", bounds).fetchone()
            pages.append(Page(items, total, self.revision))
        return pages

    def sizes(self) -> tuple[int, int]:
        pages, free, page_bytes = self._execute(
            "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchone()
        return (pages - free) * page_bytes, pages * page_bytes

    def grant(self) -> int:
        # The lease id is a new revision, so that no later process is given the same id.
        self._apply([], [])
        self._leases.add(self.revision)
        return self.revision

    def revoke(self, lease: int) -> None:
        rows = self._execute("SELECT key FROM items WHERE lease != 0 AND lease = ?", (lease,))
        if deleted := [key for (key,) in rows]:
            self._apply([], deleted)
        self._leases.discard(lease)

    def close(self) -> None:
        self._connection.close()

    def _apply(self, puts: list[Put], deleted: list[bytes]) -> None:
        revision = self.revision + 1
        with self._connection:
            self._execute("UPDATE head SET revision = ?", (revision,))
            self._connection.executemany(_PUT, [(*put, revision) for put in puts])
            self._connection.executemany("DELETE FROM items WHERE key = ?", zip(deleted))
        self.revision = revision
        changes = [Change(key, None, revision) for key in deleted]
        changes += [Change(key, value, revision) for key, value, _ in puts]
        if changes:
            self.committed.append(changes)


def _connect(path: Path | None) -> sqlite3.Connection:
    connection = None
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
        connection = sqlite3.connect(path or ":memory:", timeout=0, check_same_thread=False)
        connection.executescript(_OPEN)
    except (sqlite3.Error, OSError) as error:
        if connection:
            connection.close()
        if isinstance(error, sqlite3.Error) and error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise FailedPrecondition(
                f"{path} is in use by another process. Stop that one, or use etcd to run several servers."
            ) from None
        raise FailedPrecondition(f"Cannot open {path}: {error}") from None
    return connection


def _bounds(span: Range | Delete) -> tuple[bytes, bytes]:
    return span.key, span.end or span.key + b"\0"


def _refuse_overlap(puts: list[Put], deletes: list[Delete]) -> None:
    """etcd refuses a batch that writes a key twice, so this store must too."""
    keys = sorted({put.key for put in puts})
    if len(keys) < len(puts) or any(
        bisect_left(keys, first) < bisect_left(keys, end) for first, end in map(_bounds, deletes)
    ):
        raise InvalidArgument("A batch writes one key twice.")
