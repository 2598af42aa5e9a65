"""On a real etcd, what grows the most is held back before it can stop the others, and loses nothing."""

import asyncio

import pytest

import perdure
from perdure_protocol import calls
from perdure_protocol.errors import ResourceExhausted
from perdure_protocol.limits import MIB
from perdure_protocol.storage_limit import is_storage_limit
from tests.integration import workflows as w
from tests.integration.controller import hogs
from tests.integration.harness import finished, start, until, until_counted, worker_for
from tests.support.etcd import Etcd
from tests.support.processes import eventually

QUOTA = 32 * MIB


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path, f"--quota-backend-bytes={QUOTA}", fsync=False) as running:
        yield running
        assert "space exceeded" not in running.output()


async def restart(harness, etcd):
    client = await harness.start(worker=False, etcd=(etcd.url,))
    await eventually(lambda: harness.server.space.capacity < QUOTA)
    return client


@pytest.fixture
async def client(harness, etcd):
    return await restart(harness, etcd)


def working(client):
    return worker_for(client, workflows=w.WORKFLOWS + hogs.HOGS)


async def check_neighbours_go_on(client, waiting):
    await waiting.signal(w.message, "went on")
    assert await waiting.result() == ["went on"]
    assert await (await finished(client, w.tree, 1, 2)).result() == 3


async def until_stopped(harness, handle):
    """Old revisions count until they are compacted, so a first hold may lift again."""
    seen = []

    async def stopped():
        now = await handle.describe()
        seen.append(now.held and now.run_id)
        return len(seen) > 40 and seen[-1] and len(set(seen[-40:])) == 1 and now

    return await eventually(stopped)


async def test_a_loop_is_held_over_a_restart_and_goes_on_after_a_purge(harness, etcd, client):
    async with working(client):
        neighbour = await start(client, w.collect, 1)
        await start(client, hogs.loop, hogs.noise(100_000), id="loop")
        held = await until_stopped(harness, loop := client.handle("loop", hogs.loop))
        assert "the runs of loop and its children" in held.held
        await check_neighbours_go_on(client, neighbour)

    await restart(harness, etcd)
    await until(loop, lambda now: now.held)

    async with working(client):
        assert await (await finished(client, w.steps, 2)).result() == [0, 1]
        await loop.suspend()
        runs = await loop.purge(force=True, dry_run=True)
        await until_counted(client, "WorkflowId = 'loop' AND CloseTime IS NOT NULL", runs - 1)
        assert (await client.matching("WorkflowId = 'loop'").purge()).done == runs - 1
        await loop.signal(hogs.stop)
        await loop.resume()
        assert await loop.result() == runs - 1


async def test_a_burst_of_large_signals_is_refused_in_part_and_none_that_was_taken_is_lost(harness, client):
    neighbour = await start(client, w.collect, 1)
    sink = await start(client, hogs.sink, id="sink")
    taken = []

    async def send(number):
        request = calls.SIGNAL.request(namespace="default", workflow_execution={"workflow_id": "sink"})
        request.signal_name, request.request_id = w.message.name, str(number)
        w.message.encode([number, hogs.noise(MIB // 4, number).hex()], request.input)
        try:
            await harness.call(calls.SIGNAL, request)
            taken.append(number)
        except ResourceExhausted as refusal:
            assert is_storage_limit(refusal) and "Purge runs" in refusal.message

    await asyncio.gather(*map(send, range(2 * QUOTA // (MIB // 2))))

    assert 0 < len(taken) * MIB // 2 < QUOTA * 0.7
    async with working(client):
        await check_neighbours_go_on(client, neighbour)
    await sink.terminate()
    stored = [
        event
        for event in (await sink.history()).events
        if event.HasField("workflow_execution_signaled_event_attributes")
    ]
    assert sorted(int(event.workflow_execution_signaled_event_attributes.request_id) for event in stored) == sorted(
        taken
    )


async def test_a_flood_of_heartbeats_is_slowed_and_its_attempt_lives(harness, client):
    @perdure.workflow
    async def beating() -> str:
        return await w.note.options(task_queue="by-hand", heartbeat_timeout=60)("")

    async with worker_for(client, workflows=[beating, *w.WORKFLOWS]):
        neighbour, handle = await start(client, w.collect, 1), await start(client, beating)
        poll = calls.POLL_ACTIVITY_TASK.request(namespace="default", task_queue={"name": "by-hand"})
        token = (await harness.call(calls.POLL_ACTIVITY_TASK, poll)).task_token
        beat = calls.HEARTBEAT.request(namespace="default", task_token=token)
        beat.details.payloads.add(data=hogs.noise(MIB // 2))
        with pytest.raises(ResourceExhausted, match="Purge runs"):
            for _ in range(10 * QUOTA // beat.ByteSize()):
                await harness.call(calls.HEARTBEAT, beat)

        await check_neighbours_go_on(client, neighbour)
        answer = calls.COMPLETE_ACTIVITY.request(namespace="default", task_token=token)
        w.message.encode("done", answer.result)
        await harness.call(calls.COMPLETE_ACTIVITY, answer)
        assert await handle.result() == "done"


async def test_a_tree_of_small_children_is_held_as_one_and_can_be_purged(harness, client):
    async with working(client):
        neighbour = await start(client, w.collect, 1)
        tree = await start(client, hogs.brood, hogs.noise(50_000), id="brood")
        assert "the runs of brood and its children" in (await until_stopped(harness, tree)).held
        await check_neighbours_go_on(client, neighbour)

        await tree.purge(force=True, recursive=True)

        assert not await harness.keys("/brood")
        await harness.until_gone("/usage/")
