"""A run that is in the store and in the database at once: while it moves, and after the store has been restored."""

import asyncio
import random
import shutil
from dataclasses import replace

import pytest

from perdure_cluster.database.interface import DatabaseUnavailable, Insert
from perdure_controller.queues.mover import Mover
from perdure_controller.shard.runs import Runs
from perdure_controller.storage.reader import RunReader
from perdure_protocol.limits import MIB
from perdure_protocol.storage_limit import storage_limit
from perdure_protocol.tuning import DEFAULT_TUNING
from tests.integration import workflows as w
from tests.integration.harness import finished, start, until_counted
from tests.support.processes import eventually

# Each commit is a checkpoint, so runs get keys and are left to the mover.
NO_LOG = replace(DEFAULT_TUNING, log_runs=0)
FINISHED = ["first", "second", "third"]


async def back_up_store(harness):
    """Returns a function that takes the store back to now, and leaves the database as it is."""
    data, backup = harness.directory / "data", harness.directory / "backup"
    await harness.stop()
    shutil.copytree(data, backup, ignore=shutil.ignore_patterns("runs.db*"))

    async def restore():
        await harness.stop()
        for file in data.glob("perdure.db*"):
            file.unlink()
        shutil.copytree(backup, data, dirs_exist_ok=True)

    return restore


def hold_mover(monkeypatch):
    released, sweep = asyncio.Event(), Mover.sweep

    async def held(mover):
        await released.wait()
        return await sweep(mover)

    monkeypatch.setattr(Mover, "sweep", held)
    return released


async def test_a_restored_parent_hears_from_a_child_that_only_the_database_has(harness):
    parent = await start(await harness.start(worker=False), w.tree, 1, 1, id="parent")
    restore = await back_up_store(harness)
    await harness.start()
    await parent.result()
    await harness.until_moved("parent")

    await restore()
    await harness.start()
    assert await asyncio.wait_for(parent.result(), 10) == 2


async def test_a_restored_run_goes_on_when_the_row_of_its_earlier_ending_expires(harness):
    client = await harness.start(worker=False)
    await client.set_policy("keep", {"retention": {"any": "1h"}})
    handle = await start(client, w.steps, 1, id="reopened")
    restore = await back_up_store(harness)
    await harness.start(worker=False)
    await handle.terminate()
    await harness.until_moved("reopened")

    await restore()
    await harness.start(worker=False)
    assert (await handle.describe()).status == "running"
    harness.skip(7200)
    await until_counted(client, "ExecutionStatus = 'Terminated'", 0)
    await harness.start()
    assert await handle.result() == [0]


@pytest.mark.parametrize(
    ("workflow", "args"), [(w.steps, [20]), (w.fan_out, [random.Random(0).randbytes(MIB), 1])], ids=["pages", "chunks"]
)
async def test_a_run_that_moves_while_it_is_verified_is_not_called_corrupt(harness, monkeypatch, workflow, args):
    released, decode = hold_mover(monkeypatch), RunReader._decode_events
    handle = await finished(await harness.start(tuning=NO_LOG), workflow, *args, id="moving")

    async def move_first(reader, value):
        if not released.is_set():
            released.set()
            await harness.until_moved("moving")
        return await decode(reader, value)

    monkeypatch.setattr(RunReader, "_decode_events", move_first)
    assert not (await handle.verify()).fault
    assert released.is_set()


def keep_waiting_for_room(monkeypatch, id):
    find = Runs.find

    async def refuse_one(runs, namespace, workflow_id, *args, **options):
        if workflow_id == id:
            raise storage_limit("This workflow waits for room to leave the log.")
        return await find(runs, namespace, workflow_id, *args, **options)

    monkeypatch.setattr(Runs, "find", refuse_one)


async def test_a_workflow_that_waits_for_room_keeps_no_other_from_moving(harness, monkeypatch):
    released = hold_mover(monkeypatch)
    client = await harness.start(tuning=NO_LOG)
    for id in ("stuck", "other"):
        await finished(client, w.steps, 1, id=id)
    keep_waiting_for_room(monkeypatch, "stuck")
    released.set()
    await harness.until_moved("other")


def time_out_writes(harness, monkeypatch, is_too_slow):
    """Fails a write if `is_too_slow` holds of the ids of the finished runs in it. Returns those of each failure."""
    write, failures = harness.database.write, []

    async def write_unless_too_slow(statements):
        inserts = [each for each in statements if isinstance(each, Insert) and each.table == "runs"]
        # Only a finished run's row has a current execution.
        ids = [id for each in inserts for row in each.rows if row[-2] for id in FINISHED if id.encode() in row]
        if ids and is_too_slow(ids):
            failures.append(ids)
            raise DatabaseUnavailable("no answer came in time")
        await write(statements)

    monkeypatch.setattr(harness.database, "write", write_unless_too_slow)
    return failures


async def test_runs_expire_while_no_run_can_move(harness, monkeypatch):
    monkeypatch.setattr("perdure_controller.queues.mover._FIRST_RETRY_SECONDS", 0)
    client = await harness.start(tuning=replace(NO_LOG, shards=1))
    await finished(client, w.steps, 1, id="old")
    await harness.until_moved("old")
    failures = time_out_writes(harness, monkeypatch, lambda ids: True)
    await finished(client, w.steps, 1, id="first")
    await eventually(lambda: failures)

    harness.skip(8 * 86_400)

    await harness.until_gone("/old/")
    assert await client.handle("first").result() == [0]


@pytest.mark.parametrize(
    ("is_too_slow", "left"),
    [(lambda ids: len(ids) > 1, []), (lambda ids: "first" in ids, ["first"])],
    ids=["any batch", "one run"],
)
async def test_a_batch_that_always_times_out_moves_run_by_run(harness, monkeypatch, is_too_slow, left):
    monkeypatch.setattr("perdure_controller.queues.mover._FIRST_RETRY_SECONDS", 0.05)
    released = hold_mover(monkeypatch)
    client = await harness.start(tuning=replace(NO_LOG, shards=1))
    for id in FINISHED:
        await finished(client, w.steps, 1, id=id)
    failures = time_out_writes(harness, monkeypatch, is_too_slow)

    released.set()

    await harness.until_moved(*(id for id in FINISHED if id not in left))
    assert sorted(failures[0]) == FINISHED
    assert [id for id in FINISHED if await harness.keys("/closed/", id)] == left


async def test_with_no_database_a_workflow_that_waits_for_room_keeps_no_other_from_expiring(harness, monkeypatch):
    harness.embedded_database = False
    client = await harness.start()
    await finished(client, w.steps, 1, id="stuck")
    await finished(client, w.fail, id="other")
    keep_waiting_for_room(monkeypatch, "stuck")
    harness.skip(400 * 86_400)
    await harness.until_gone("/other/")
