import pytest

import perdure
from perdure.artifacts.run_storage import RunStorage
from perdure.testing import Environment
from tests.support.processes import eventually

GO = perdure.Signal[None]("go")


@perdure.workflow
async def nothing():
    pass


@perdure.workflow
async def parent():
    await nothing.options(id="child")()


@perdure.workflow
async def endless():
    await GO.receive()
    perdure.continue_as_new()


@pytest.fixture
async def env():
    async with Environment() as env:
        await env.serve(nothing, parent, endless, task_queue="q")
        yield env


async def started(env, workflow, id):
    return await env.client.start(workflow, id=id, task_queue="q")


async def write(storage, workflow_id, run_id):
    await storage.hold([run_id], workflow_id, run_id)
    await (await storage.store()).put(f"runs/{run_id}/artifacts/job/a", b"data")


async def writers_left(storage):
    await storage.delete_expired()
    return [name.split("/")[1] for name in await (await storage.store()).names("runs")]


async def test_an_artifact_lasts_as_long_as_a_run_that_wrote_or_took_it(env, storage):
    storage = RunStorage(env.client, storage)
    runs = writer, taker, other = [await started(env, nothing, id) for id in ("writer", "taker", "other")]
    for run in runs:
        await run.result()
    await write(storage, writer.id, writer.run_id)
    await write(storage, other.id, other.run_id)
    await storage.hold([writer.run_id], taker.id, taker.run_id)
    await writer.purge()
    await other.purge()
    # A later workflow with the same id holds nothing.
    await started(env, nothing, "other")
    assert await writers_left(storage) == [writer.run_id]
    await taker.purge()
    assert await writers_left(storage) == []
    assert await (await storage.store()).names("holds") == []


async def test_a_parent_holds_its_childs_artifacts_and_a_chain_its_earlier_runs(env, tmp_path):
    storage = RunStorage(env.client, str(tmp_path))
    await (await started(env, parent, "parent")).result()
    child, chain = await env.client.handle("child").describe(), await started(env, endless, "chain")
    await write(storage, child.id, child.run_id)
    await write(storage, chain.id, chain.run_id)
    await chain.signal(GO)

    async def has_continued():
        return (await chain.describe()).run_id != chain.run_id

    await eventually(has_continued)
    await env.client.handle("child").purge()
    assert await env.client.handle("chain", run_id=chain.run_id).purge() == 1
    assert await writers_left(storage) == sorted([child.run_id, chain.run_id])
    await env.client.handle("parent").purge()
    assert await writers_left(storage) == [chain.run_id]


async def test_another_engine_leaves_them_alone(env, tmp_path):
    storage, run = RunStorage(env.client, str(tmp_path)), await started(env, nothing, "writer")
    await write(storage, run.id, run.run_id)
    async with Environment() as other:
        await RunStorage(other.client, str(tmp_path)).delete_expired()
    assert await writers_left(storage) == [run.run_id]
