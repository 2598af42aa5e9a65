"""A database that is down, missing or another store's, and a host that has lost its shards."""

import asyncio
import shutil

import pytest

import perdure
from perdure_cluster.database.interface import Execute, RequirementFailed
from perdure_protocol import calls
from perdure_protocol.errors import FailedPrecondition, Unavailable
from perdure_server.serve import serve
from perdure_server.settings import BadSettings, Settings
from tests.integration import workflows as w
from tests.integration.harness import finished, keys_in, start, until_counted
from tests.support.processes import eventually, free_port


def describe(harness, id):
    """With no retry."""
    return harness.call(calls.DESCRIBE, calls.DESCRIBE.request(namespace="default", execution={"workflow_id": id}))


def start_once(harness, id):
    fields = {"workflow_type": {"name": "fail"}, "task_queue": {"name": w.QUEUE}}
    return harness.call(calls.START, calls.START.request(namespace="default", workflow_id=id, **fields))


async def test_runs_go_on_while_the_database_is_down_and_move_when_it_is_back(harness, etcd, own_postgres):
    settings = {"etcd": (etcd.url,), "database": own_postgres.url()}
    client = await harness.start(**settings)
    await finished(client, w.steps, 1, id="moved")
    waiting, sleeping = [await start(client, w.collect, 1, id=id) for id in ("waiting", "sleeping")]
    await harness.until_moved("moved")
    await harness.start(**settings)
    await client.count()

    own_postgres.kill()
    await waiting.signal(w.message, "during")
    assert await waiting.result() == ["during"]
    assert await (await start(client, w.steps, 2, id="during")).result() == [0, 1]
    count = calls.COUNT.request(namespace="default")
    for refused in (
        lambda: describe(harness, "moved"),
        lambda: start_once(harness, "moved"),
        lambda: harness.call(calls.COUNT, count),
    ):
        with pytest.raises(Unavailable, match="The database is unavailable: PostgreSQL"):
            await refused()

    # A host that starts now cannot tell which ids are used, and still serves the runs in the store.
    await harness.start(**settings)
    await sleeping.signal(w.message, "restarted")
    assert await sleeping.result() == ["restarted"]
    assert await client.handle("during").result() == [0, 1]
    with pytest.raises(Unavailable, match="The database is unavailable"):
        await start_once(harness, "unknown")

    await asyncio.to_thread(own_postgres.start)
    await harness.until_moved("waiting", "sleeping", "during")
    assert sorted([run.id async for run in client.list("ExecutionStatus = 'Completed'")]) == [
        *("during", "moved", "sleeping", "waiting")
    ]
    assert await client.count() == 4


async def test_a_store_refuses_to_serve_with_no_database_or_another(harness, etcd, postgres, tmp_path):
    own, empty, foreign = [await postgres.new_database() for _ in range(3)]
    await harness.start(database=foreign)
    client = await harness.start(etcd=(etcd.url,), database=own)
    await finished(client, w.steps, 1, id="moved")
    await harness.until_moved("moved")

    for database, cause in ((None, "started without one"), (empty, "an empty one"), (foreign, "given another one")):
        with pytest.raises(FailedPrecondition, match=cause):
            await harness.start(etcd=(etcd.url,), database=database)
    with pytest.raises(FailedPrecondition, match="runs of another store"):
        async with serve(Settings(listen="127.0.0.1:0", data_dir=tmp_path / "new", database=own)):
            pass
    await harness.start(etcd=(etcd.url,), database=own)
    assert await client.handle("moved").result() == [0]


async def test_the_embedded_store_refuses_to_serve_without_its_second_file(harness, tmp_path):
    await harness.start()
    await harness.stop()
    shutil.move(tmp_path / "data/runs.db", tmp_path)
    with pytest.raises(FailedPrecondition, match="an empty one"):
        await harness.start()


async def test_a_wrong_database_that_was_down_at_the_start_stops_the_server(harness, postgres, own_postgres):
    await harness.start(database=await postgres.new_database())
    own_postgres.kill()
    await harness.start(database=own_postgres.url(), worker=False)
    await asyncio.to_thread(own_postgres.start)
    with pytest.raises(FailedPrecondition, match="an empty one"):
        await harness.server.broken


@pytest.mark.parametrize(
    ("url", "error", "cause"),
    [
        ("mysql://127.0.0.1/runs", BadSettings, "takes a URL"),
        ("postgresql://me:secret@127.0.0.1:{port}/runs", FailedPrecondition, "must be up the first time"),
        ("postgresql://me:secret@127.0.0.1:port/runs", FailedPrecondition, "PostgreSQL"),
        ("postgresql://me:secret@127.0.0.1:{port}/runs?sslmode=maybe", FailedPrecondition, "sslmode"),
    ],
)
async def test_a_bad_url_is_refused_with_the_cause_and_without_the_password(harness, url, error, cause):
    with pytest.raises(error, match=cause) as refusal:
        await harness.start(database=url.format(port=free_port()))
    assert "secret" not in str(refusal.value)


async def test_no_run_moves_until_every_host_has_the_database(harness, etcd, postgres):
    url = await postgres.new_database()
    async with serve(Settings(listen="127.0.0.1:0", etcd=(etcd.url,))):
        client = await harness.start(etcd=(etcd.url,), database=url)
        handles = [await finished(client, w.steps, 1, id=f"run-{number}") for number in range(8)]
        finished_runs = harness.server.history.finished
        await eventually(lambda: finished_runs.claims.tokens)
        assert not any(map(finished_runs.accepts, finished_runs.claims.tokens))
        assert len(await keys_in(harness.server.store, "/closed/")) == 8
    await harness.until_moved("run-")
    await until_counted(client, "", 8)
    assert [await handle.result() for handle in handles] == [[0]] * 8


async def test_a_host_that_has_lost_a_shard_cannot_write_its_rows(harness, restart):
    client = await restart()
    handle = await finished(client, w.steps, 1, id="kept")
    await harness.until_moved("kept")
    stale_tokens = dict(harness.server.history.finished.claims.tokens)

    await restart()
    await client.count()
    with pytest.raises(RequirementFailed):
        await harness.server.history.finished.claims.write(stale_tokens, [Execute("DELETE FROM runs")])
    assert await handle.result() == [0]
    assert await handle.purge() == 1
    with pytest.raises(perdure.NotFound):
        await handle.describe()
