import asyncio

import pytest

from perdure_protocol.endpoint import deadline
from perdure_protocol.errors import Moved, Unavailable
from perdure_protocol.partitions import NEXUS, WORKFLOW
from tests.unit.matching.harness import now, with_harness


@with_harness
async def test_the_poller_that_has_waited_longest_gets_the_task(harness):
    first, second = await harness.begin_poll(), await harness.begin_poll()
    await harness.offer("task")
    assert (await first, await second) == ("task", "")


@with_harness
async def test_a_poll_is_answered_empty_after_a_minute_or_before_its_deadline(harness):
    assert (await harness.poll(), now()) == ("", 60)
    deadline.set(64)
    assert (await harness.poll(), now()) == ("", 63)


@with_harness
async def test_no_task_is_lost_at_whatever_moment_its_poller_leaves(harness):
    delivered = []
    for turns in range(12):
        name = f"task{turns}"
        leaving = await harness.begin_poll()
        await harness.offer(name)
        for _ in range(turns):
            await asyncio.sleep(0)
        delivered.append(not leaving.cancel())
        began = now()
        assert await (leaving if delivered[-1] else harness.poll()) == name
        assert now() - began < 1
    assert (delivered[0], delivered[-1]) == (False, True)


@with_harness
async def test_a_task_that_starts_after_its_poller_left_is_handed_back(harness):
    harness.before_start.append(lambda: asyncio.sleep(5))
    await harness.offer("task")
    (await harness.begin_poll()).cancel()
    await asyncio.sleep(6)
    assert not harness.started
    assert await harness.poll() == "task"


@with_harness
async def test_a_task_is_kept_while_history_is_unavailable(harness):
    async def fail():
        raise Unavailable("The shard is moving.")

    await harness.poll()
    harness.before_start.append(fail)
    await harness.offer("task")
    began = now()
    with pytest.raises(Unavailable):
        await harness.poll()
    assert await harness.poll() == "task"
    assert now() - began < 1


@with_harness
async def test_a_worker_that_shuts_down_gets_empty_answers_even_to_late_polls(harness):
    stopping, staying = await harness.begin_poll(worker="stopping"), await harness.begin_poll(worker="staying")
    await harness.shut_down("stopping")
    await harness.offer("first", "second")
    assert (await stopping, await staying, await harness.poll("stopping")) == ("", "first", "")
    assert now() < 1


@with_harness
async def test_a_shutdown_ends_only_the_polls_of_the_queue_and_the_kinds_that_it_names(harness):
    waiting = await harness.begin_poll()
    await harness.shut_down("worker", task_queue="temporal-sys/worker-commands/default/key", sticky_task_queue="")
    await harness.shut_down("worker", task_queue_types=[WORKFLOW, NEXUS])
    await harness.shut_down("worker", namespace="other")
    await harness.offer("first", "second")
    assert (await waiting, await harness.poll()) == ("first", "second")


@with_harness
async def test_a_nexus_poll_waits_until_its_time_is_up_or_its_worker_stops(harness):
    await harness.offer("activity")
    assert (await harness.poll_nexus("worker"), now()) == ("", 60)
    waiting = asyncio.create_task(harness.poll_nexus("worker"))
    await asyncio.sleep(5)
    await harness.shut_down("worker", task_queue_types=[NEXUS])
    assert (await waiting, await harness.poll_nexus("worker"), now()) == ("", "", 65)


@with_harness
async def test_a_sticky_queue_takes_tasks_only_while_its_worker_has_polled_lately(harness):
    assert not await harness.offer_sticky("never polled")
    await harness.poll_sticky()
    await asyncio.sleep(9)
    assert await harness.offer_sticky("busy")
    await asyncio.sleep(2)
    assert not await harness.offer_sticky("gone")


@with_harness
async def test_a_stopped_workers_sticky_tasks_go_to_the_others(harness):
    await harness.poll_sticky()
    await harness.offer_sticky("waiting")
    await harness.shut_down("worker")
    await asyncio.sleep(0.1)
    assert harness.unstuck == ["waiting"]
    assert not await harness.offer_sticky("later")


@with_harness
async def test_pollers_are_sent_on_when_their_queue_moves(harness):
    poll = await harness.begin_poll()
    harness.change_members(owner=False)
    with pytest.raises(Moved):
        await poll
    with pytest.raises(Moved):
        await harness.offer("task")
