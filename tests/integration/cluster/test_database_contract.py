"""What both SQL engines promise. Filters on both are tested with Frontend."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import pytest

from perdure_cluster.database import postgres as postgres_module
from perdure_cluster.database import query_pool
from perdure_cluster.database.interface import (
    DatabaseUnavailable,
    Execute,
    ExecuteEach,
    Insert,
    Require,
    RequirementFailed,
    SearchTimeout,
)
from perdure_cluster.database.postgres import PostgresDatabase
from perdure_cluster.database.query_pool import THREADS, QueryPool
from perdure_cluster.database.sqlite import SqliteDatabase

SHARDS = "SELECT shard, token FROM shards ORDER BY 1"


@pytest.fixture(params=["sqlite", "postgres"])
async def database(request, tmp_path, stack, monkeypatch):
    monkeypatch.setattr(query_pool, "MAX_SEARCH_SECONDS", 0.2)
    monkeypatch.setitem(postgres_module._SEARCH_SETTINGS, "statement_timeout", "200ms")
    if request.param == "sqlite":
        opened = SqliteDatabase(tmp_path / "runs.db", QueryPool(stack.enter_context(ThreadPoolExecutor(THREADS))))
    else:
        opened = PostgresDatabase(await request.getfixturevalue("postgres").new_database())
    stack.push_async_callback(opened.close)
    assert not await opened.has_tables()
    await asyncio.gather(opened.create_tables(), opened.create_tables())
    return opened


async def test_statements_apply_in_order(database):
    await database.write(
        [
            Insert("shards", [(number, "old") for number in range(20_000)]),
            Execute("DELETE FROM shards WHERE shard IN ? AND token = ?", [list(range(3, 20_000)), "old"]),
            ExecuteEach("UPDATE shards SET token = ? WHERE shard = ?", [("a", 0), ("b", 2)]),
        ]
    )
    assert await database.read(SHARDS) == await database.search(SHARDS, []) == [(0, "a"), (1, "old"), (2, "b")]
    assert await database.read_each("SELECT token FROM shards WHERE shard = ?", [[2], [9], [0]]) == [("b",), ("a",)]


async def test_a_requirement_that_fails_undoes_the_transaction(database):
    await database.write([Insert("shards", [(0, "a")])])
    with pytest.raises(RequirementFailed):
        await database.write([Insert("shards", [(1, "b")]), Require("SELECT 1 FROM shards WHERE token = ?", ["c"], 1)])
    assert await database.read(SHARDS) == [(0, "a")]


async def test_a_search_that_never_ends_is_stopped(database):
    with pytest.raises(SearchTimeout):
        await database.search("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n", [])
    assert await database.search(SHARDS, []) == []


async def test_a_host_that_freezes_in_a_transaction_loses_its_locks(postgres, stack, monkeypatch):
    monkeypatch.setitem(postgres_module._SETTINGS, "idle_in_transaction_session_timeout", "500ms")
    url = await postgres.new_database()
    frozen, successor = PostgresDatabase(url), PostgresDatabase(url)
    stack.push_async_callback(frozen.close)
    stack.push_async_callback(successor.close)
    await successor.create_tables()
    await successor.write([Insert("shards", [(0, "old")])])
    has_frozen, thawed, copy = asyncio.Event(), asyncio.Event(), asyncpg.Connection.copy_records_to_table

    async def freeze(*arguments, **options):
        has_frozen.set()
        await thawed.wait()
        await copy(*arguments, **options)

    monkeypatch.setattr(asyncpg.Connection, "copy_records_to_table", freeze)
    fence = Require("SELECT 1 FROM shards WHERE token = ?", ["old"], 1)
    late = asyncio.ensure_future(frozen.write([fence, Insert("shards", [(1, "late")])]))
    await has_frozen.wait()
    await successor.write([Execute("UPDATE shards SET token = 'new'")])
    thawed.set()
    with pytest.raises(DatabaseUnavailable):
        await late
    assert await successor.read(SHARDS) == [(0, "new")]
