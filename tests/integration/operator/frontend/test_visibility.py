import asyncio
import math
import shutil
import sqlite3
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes
from temporalio.service import RPCError

from perdure_cluster import keys
from perdure_cluster.database import query_pool, sqlite
from perdure_cluster.database.temp_dir import index_temp_dir
from perdure_cluster.store.interface import Compacted, Delete, Put
from perdure_cluster.store.sqlite import SqliteStore
from perdure_operator.frontend.visibility import THREADS, QueryPool, search
from perdure_operator.frontend.visibility.filters import Filter, compile_filter
from perdure_operator.frontend.visibility.read_model import ReadModel
from perdure_protocol.errors import InvalidArgument, Unavailable
from tests.integration.operator.frontend.workflows import CUSTOMER, QUEUE, listed, register
from tests.integration.temporal_sdk.user import User
from tests.support.hosts import Intercepted
from tests.support.processes import eventually
from tests.support.temporal_messages import command


async def test_attributes_and_memo_are_listed_with_their_types(client):
    values = {
        CUSTOMER: "ada",
        SearchAttributeKey.for_int("Amount"): 5,
        SearchAttributeKey.for_keyword_list("Tags"): ["x", "y"],
        SearchAttributeKey.for_datetime("Due"): datetime(2030, 1, 1, tzinfo=UTC),
    }
    await register(client, *values)
    attributes = TypedSearchAttributes([SearchAttributePair(*pair) for pair in values.items()])
    await client.start_workflow("Obedient", id="w", task_queue=QUEUE, search_attributes=attributes, memo={"m": 1})
    await client.start_workflow("Obedient", id="plain", task_queue=QUEUE)
    (run,) = await listed(client, "Customer = 'ada' AND Amount > 4 AND Tags = 'y' AND Due > '2029-01-01T00:00:00Z'", 1)
    assert (run.id, await run.memo()) == ("w", {"m": 1})
    assert {key: run.typed_search_attributes[key] for key in values} == values


async def test_lists_follow_a_run_from_start_to_deletion(client, worker):
    await register(client, CUSTOMER)
    await listed(client, "", 0)
    handle = await client.start_workflow("Obedient", id="w", task_queue=QUEUE)
    await handle.signal("serve", "ada")
    await listed(client, "Customer = 'ada' AND ExecutionStatus = 'Running'", 1)
    await handle.signal("serve", "")
    await handle.signal("order", "finish")
    await listed(client, "Customer IS NULL AND ExecutionStatus = 'Completed' AND HistoryLength > 4", 1)
    await client.workflow_service.delete_workflow_execution(
        api.DeleteWorkflowExecutionRequest(namespace="default", workflow_execution={"workflow_id": "w"})
    )
    await listed(client, "", 0)


async def test_pages_counts_and_the_older_list_calls(client):
    handles = [await client.start_workflow("Obedient", id=f"it's {n}", task_queue=QUEUE) for n in range(7)]
    for handle in handles[:2]:
        await handle.terminate()
    await listed(client, "CloseTime IS NOT NULL", 2)
    await listed(client, "", 7)
    assert [run.id async for run in client.list_workflows(page_size=3)] == [each.id for each in reversed(handles)]
    counted = await client.count_workflows("GROUP BY ExecutionStatus")
    assert [(*group.group_values, group.count) for group in counted.groups] == [("Running", 5), ("Terminated", 2)]

    service = client.workflow_service
    still_open = await service.list_open_workflow_executions(
        api.ListOpenWorkflowExecutionsRequest(namespace="default", execution_filter={"workflow_id": "it's 3"})
    )
    closed = await service.list_closed_workflow_executions(
        api.ListClosedWorkflowExecutionsRequest(
            namespace="default",
            status_filter={"status": "WORKFLOW_EXECUTION_STATUS_TERMINATED"},
            start_time_filter={"earliest_time": datetime(2020, 1, 1), "latest_time": datetime(9999, 1, 1)},
        )
    )
    found = [info.execution.workflow_id for info in (*still_open.executions, *closed.executions)]
    assert found == ["it's 3", "it's 1", "it's 0"]
    with pytest.raises(RPCError, match="GROUP BY is for counting"):
        await listed(client, "GROUP BY ExecutionStatus", 0)


async def test_a_workflow_that_continues_as_new_is_never_listed_without_an_open_run(client):
    user = User(client)
    await user.start()
    await listed(client, "ExecutionStatus = 'Running'", 1)
    for _ in range(20):
        await user.finish(await user.take_task(), command("continue_as_new_workflow_execution"))
        assert (await client.count_workflows("ExecutionStatus = 'Running'")).count == 1


def summary(number):
    info = WorkflowExecutionInfo(execution={"workflow_id": "w", "run_id": str(number)})
    return Put(keys.SUMMARIES + b"ns/w/%d" % number, info.SerializeToString())


async def count(model, query=""):
    await model.catch_up()
    return (await search.count(model.database, compile_filter(query, "ns", {}, model.database.dialect)))[0][1]


@pytest.fixture
async def store():
    store = Intercepted(SqliteStore(None, None))
    for start in range(0, 2000, 100):
        await store.commit([summary(number) for number in range(start, start + 100)])
    yield store
    await store.close()


@pytest.mark.parametrize("threaded", [False, True])
async def test_the_index_is_built_from_the_store_and_misses_nothing_when_its_watch_is_cut(store, threaded):
    cut = asyncio.Event()

    async def deaf_watch(prefix, after_revision):
        del store.watch
        await cut.wait()
        raise Compacted("The changes are gone.")
        yield

    store.watch = deaf_watch
    with ThreadPoolExecutor(2) as executor:
        model = ReadModel(store, QueryPool(executor if threaded else None))
        assert await count(model) == 2000
        await store.commit([Delete(summary(7).key), Delete(summary(8).key), summary(2000)])
        cut.set()

        async def caught_up():
            total = await count(model)
            assert total >= 1999, "The old copy serves until the new one is whole."
            return total == 1999

        await eventually(caught_up)
        assert await count(model, "RunId IN ('7', '8', '2000')") == 1
        await model.close()


@pytest.fixture
def endless_query(monkeypatch):
    """Returns a query's task once it is reading the runs."""
    began, connect = threading.Event(), sqlite3.connect

    def connect_with_signal(*arguments, **options):
        db = connect(*arguments, **options)
        db.create_function("begin_reading", 0, lambda: began.set() or 1)
        return db

    async def start(model):
        await model.catch_up()
        began.clear()
        numbers = "SELECT begin_reading() FROM runs WHERE RunId = x'30' UNION ALL SELECT i FROM n"
        endless = Filter(f"(WITH RECURSIVE n(i) AS ({numbers}) SELECT count(*) FROM n)", [], False, None)
        query = asyncio.ensure_future(search.count(model.database, endless))
        await eventually(began.is_set)
        return query

    monkeypatch.setattr(sqlite3, "connect", connect_with_signal)
    return start


async def test_a_query_whose_caller_gives_up_frees_its_thread(store, endless_query, monkeypatch):
    monkeypatch.setattr(query_pool, "MAX_SEARCH_SECONDS", math.inf)
    with ThreadPoolExecutor(1) as executor:
        model = ReadModel(store, QueryPool(executor))
        (await endless_query(model)).cancel()
        assert await count(model) == 2000
        await model.close()


async def test_slow_queries_hold_up_neither_quick_ones_nor_changes(store, endless_query, monkeypatch):
    monkeypatch.setattr(query_pool, "MAX_SEARCH_SECONDS", math.inf)
    monkeypatch.setattr(query_pool, "_QUICK_SECONDS", 0.02)
    with ThreadPoolExecutor(THREADS) as executor:
        model = ReadModel(store, QueryPool(executor))
        slow = [await endless_query(model) for _ in range(THREADS + 1)]
        try:
            await store.commit([summary(2000)])
            await eventually(lambda: count(model, "RunId = '2000'"))
            assert not any(query.done() for query in slow)
        finally:
            for query in slow:
                query.cancel()
        await model.close()


async def test_a_query_past_its_time_limit_is_refused_with_the_cause(store, endless_query, monkeypatch):
    monkeypatch.setattr(query_pool, "MAX_SEARCH_SECONDS", 0.05)
    monkeypatch.setattr(search, "MAX_SEARCH_SECONDS", 0.05)
    with ThreadPoolExecutor(THREADS) as executor:
        model = ReadModel(store, QueryPool(executor))
        for query in [await endless_query(model) for _ in range(query_pool.MAX_SLOW_QUERIES + 1)]:
            with pytest.raises(InvalidArgument, match=r"longer than the limit of 0\.05 seconds"):
                await query
        assert await count(model) == 2000
        await model.close()


async def test_a_slow_query_cannot_make_the_log_of_changes_grow_past_its_limit(
    store, endless_query, monkeypatch, tmp_path
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with ThreadPoolExecutor(THREADS) as executor:
        model = ReadModel(store, QueryPool(executor))
        slow = await endless_query(model)
        monkeypatch.setattr(sqlite, "MAX_LOG_BYTES", 1)
        await store.commit([summary(2000)])
        with pytest.raises(Unavailable):
            await slow
        assert await count(model) == 2001
        assert [log.stat().st_size for log in tmp_path.glob("*/*-wal")] == [0]
        await model.close()
    assert not list(tmp_path.iterdir())


def test_the_index_of_a_killed_process_is_removed_and_one_in_use_is_not(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with index_temp_dir() as in_use:
        # A copy has the same files, and no process holds its lock.
        shutil.copytree(in_use, f"{in_use}-killed")
        with index_temp_dir() as new:
            assert set(tmp_path.iterdir()) == {in_use, new}
