"""The read model's storage: an SQLite database of runs' summaries, and the queries on it."""

import contextlib
import itertools
import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence

from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from perdure_operator.frontend.paging import PAGE_BYTES, bad_token
from perdure_operator.frontend.visibility.filters import STATUS_NAMES, Filter, attribute_key, words_in
from perdure_operator.frontend.visibility.temp_dir import index_temp_dir
from perdure_protocol.conversions import nanos
from perdure_protocol.limits import MIB
from perdure_protocol.search_attributes import DOUBLE, KEYWORD, SYSTEM, TEXT, TYPE_NAMES, Value, typed, values_of

Row = tuple[Value | bytes | None, ...]

MAX_LOG_BYTES = 256 * MIB
# Instructions of SQLite's virtual machine between checks for an interrupt. Each check has to take the GIL.
_STEPS_BETWEEN_CHECKS = 200_000
_KINDS = {name.encode(): kind for kind, name in TYPE_NAMES.items()}
_MAX_PARAMETERS = 30_000
_ALWAYS_SET = ("WorkflowId", "RunId", "WorkflowType", "TaskQueue", "ExecutionStatus", "StartTime")

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
PRAGMA wal_autocheckpoint = 8192;
PRAGMA cache_size = -32768;
CREATE TABLE runs (id INTEGER PRIMARY KEY, key UNIQUE, namespace, {", ".join(SYSTEM)}, summary);
CREATE INDEX by_start ON runs (namespace, StartTime, RunId);
CREATE INDEX by_type ON runs (namespace, WorkflowType, StartTime, RunId, ExecutionStatus);
CREATE INDEX by_queue ON runs (namespace, TaskQueue, StartTime, RunId, ExecutionStatus);
CREATE INDEX by_status ON runs (namespace, ExecutionStatus, StartTime, RunId);
CREATE INDEX by_close ON runs (namespace, CloseTime);
CREATE INDEX by_id ON runs (namespace, WorkflowId);
CREATE INDEX by_run ON runs (namespace, RunId);
CREATE INDEX by_parent ON runs (namespace, ParentWorkflowId) WHERE ParentWorkflowId IS NOT NULL;
CREATE TABLE attributes (name, value, run INTEGER, PRIMARY KEY (name, value, run)) WITHOUT ROWID;
CREATE INDEX of_run ON attributes (run);
CREATE TRIGGER forget AFTER DELETE ON runs BEGIN DELETE FROM attributes WHERE run = old.id; END;
"""


class IndexReader:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def interrupt_when(self, should_stop: Callable[[], bool]) -> None:
        self._db.set_progress_handler(should_stop, _STEPS_BETWEEN_CHECKS)

    def page(self, namespace: str, wanted: Filter, size: int, token: bytes) -> tuple[list[bytes], bytes]:
        """A token names the last run of its page, not a position, so that added or deleted runs do not shift pages."""
        order, descending = wanted.order or ("StartTime", True)
        if order not in _ALWAYS_SET:
            # An open run will close later than any closed one, and run for longer.
            order = f"""ifnull({order}, {"''" if SYSTEM[order] == KEYWORD else 2**63 - 1})"""
        comparator, direction = ("<", "DESC") if descending else (">", "ASC")
        rows = self._db.execute(
            f"SELECT summary, {order}, RunId FROM runs WHERE namespace = ? AND {wanted.condition}"
            + (f" AND ({order}, RunId) {comparator} (?, ?)" if token else "")
            + f" ORDER BY {order} {direction}, RunId {direction} LIMIT ?",
            [namespace, *wanted.parameters, *_position(token), size + 1],
        )
        summaries: list[bytes] = []
        bytes_left, last = PAGE_BYTES, None
        with contextlib.closing(rows):
            for summary, *position in rows:
                bytes_left -= len(summary)
                if len(summaries) == size or (summaries and bytes_left < 0):
                    return summaries, json.dumps(last).encode()
                summaries.append(summary)
                last = position
        return summaries, b""

    def count(self, namespace: str, wanted: Filter) -> list[tuple[str, int]]:
        """Returns a count for each status if the filter groups, and otherwise one count with an empty name."""
        group, clause = ("ExecutionStatus", "GROUP BY 1 ORDER BY 1") if wanted.by_status else ("''", "")
        sql = f"SELECT {group}, count(*) FROM runs WHERE namespace = ? AND {wanted.condition} {clause}"
        return self._db.execute(sql, [namespace, *wanted.parameters]).fetchall()

    def matching_keys(self, wanted: Filter) -> list[bytes]:
        return [key for (key,) in self._db.execute(f"SELECT key FROM runs WHERE {wanted.condition}", wanted.parameters)]


class VisibilityIndex(IndexReader):
    """Not thread-safe, except for `reader`."""

    def __init__(self, in_memory: bool) -> None:
        self._cleanup = contextlib.ExitStack()
        self._uri, self._wal = ":memory:", None
        if not in_memory:
            folder = self._cleanup.enter_context(index_temp_dir())
            self._uri, self._wal = (folder / "runs.db").as_uri(), folder / "runs.db-wal"
        super().__init__(sqlite3.connect(self._uri, uri=True, check_same_thread=False))
        self._cleanup.callback(self._db.close)
        self._compacting = False
        self._db.executescript(_SCHEMA)
        self._next_id = 1
        self._listing_from = 1
        self._analyzed_at = 1

    def close(self) -> None:
        self._cleanup.close()

    def apply(self, summaries: Mapping[bytes, tuple[str, bytes] | None]) -> None:
        """Takes each key's namespace and serialized summary, or None to delete it."""
        runs: list[Row] = []
        attributes: list[Row] = []
        for key, entry in summaries.items():
            if entry:
                namespace, summary = entry
                info = WorkflowExecutionInfo.FromString(summary)
                runs.append((self._next_id, key, namespace, *_system_fields(info), summary))
                attributes += [(name, value, self._next_id) for name, value in _attributes(info)]
                self._next_id += 1
        keys = list(summaries)
        with self._db:
            for start in range(0, len(keys), _MAX_PARAMETERS):
                part = keys[start : start + _MAX_PARAMETERS]
                self._db.execute(f"DELETE FROM runs WHERE key IN ({','.join('?' * len(part))})", part)
            self._insert("runs", runs)
            self._insert("attributes", attributes)
        if self._next_id > 1000 + 4 * self._analyzed_at:
            self._analyze()
        self._limit_wal()

    def begin_listing(self) -> None:
        self._listing_from = self._next_id

    def end_listing(self) -> None:
        """Deletes the runs that were not in the listing."""
        with self._db:
            self._db.execute("DELETE FROM runs WHERE id < ?", [self._listing_from])
        self._analyze()

    @contextlib.contextmanager
    def reader(self, should_stop: Callable[[], bool]) -> Iterator[IndexReader]:
        """Usable on any thread, concurrently with the writer and other readers. Not for an index in memory.

        Each reader has a new connection, since an old one would keep planning its queries from old statistics.
        """
        with contextlib.closing(sqlite3.connect(f"{self._uri}?mode=ro", uri=True)) as db:
            reader = IndexReader(db)
            reader.interrupt_when(lambda: self._compacting or should_stop())
            yield reader

    def _limit_wal(self) -> None:
        """SQLite reuses its WAL only when no query is reading it, which never happens while slow queries overlap."""
        if self._wal is not None and self._wal.stat().st_size > MAX_LOG_BYTES:
            self._compacting = True
            try:
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                self._compacting = False

    def _insert(self, table: str, rows: Sequence[Row]) -> None:
        # Many rows to a statement: each statement has to take the GIL back from a busy event loop.
        if not rows:
            return
        placeholders = f"({','.join('?' * len(rows[0]))})"
        max_rows = _MAX_PARAMETERS // len(rows[0])
        for start in range(0, len(rows), max_rows):
            part = rows[start : start + max_rows]
            sql = f"INSERT OR IGNORE INTO {table} VALUES {','.join([placeholders] * len(part))}"
            self._db.execute(sql, list(itertools.chain.from_iterable(part)))

    def _analyze(self) -> None:
        # Without statistics, SQLite takes the namespace to be as selective as a workflow id.
        self._db.execute("ANALYZE")
        self._analyzed_at = self._next_id


def _system_fields(info: WorkflowExecutionInfo) -> Row:
    """In the order of SYSTEM."""
    started = nanos(info.start_time) // 1000
    executed = nanos(info.execution_time) // 1000 or started
    close_fields: Row = (None,) * 5
    if info.HasField("close_time"):
        closed = nanos(info.close_time) // 1000
        duration = nanos(info.execution_duration) or (closed - executed) * 1000
        close_fields = (closed, duration, info.history_length, info.history_size_bytes, info.state_transition_count)
    run, parent, root = info.execution, info.parent_execution, info.root_execution
    return (
        *(run.workflow_id, run.run_id, info.type.name, info.task_queue, STATUS_NAMES[info.status], started, executed),
        *close_fields,
        *(parent.workflow_id or None, parent.run_id or None),
        *(root.workflow_id or run.workflow_id, root.run_id or run.run_id),
    )


def _attributes(info: WorkflowExecutionInfo) -> Iterator[tuple[str, Value]]:
    for name, payload in info.search_attributes.indexed_fields.items():
        if kind := _KINDS.get(payload.metadata.get("type", b"")):
            for value in values_of(payload, kind):
                yield attribute_key(name, kind), words_in(str(value)) if kind == TEXT else value


def _position(token: bytes) -> list[Value]:
    if not token:
        return []
    try:
        value, run_id = json.loads(token)
        return [typed(value, KEYWORD if isinstance(value, str) else DOUBLE), typed(run_id, KEYWORD)]
    except (ValueError, TypeError, RecursionError):
        raise bad_token() from None
