import asyncio

import pytest

from perdure_protocol.endpoint import deadline
from perdure_protocol.errors import Moved, Unavailable
from perdure_protocol.partitions import NEXUS, WORKFLOW
from tests.unit.matching.bench import now, on_bench


@on_bench
async def test_the_poller_that_has_waited_longest_gets_the_task(bench):
    first, second = await bench.begin_poll(), await bench.begin_poll()
    await bench.offer("task")
    assert (await first, await second) == ("task", "")


@on_bench
async def test_a_poll_is_answered_empty_after_a_minute_or_before_its_deadline(bench):
    assert (await bench.poll(), now()) == ("", 60)
    deadline.set(64)
    assert (await bench.poll(), now()) == ("", 63)


@on_bench
async def test_no_task_is_lost_at_whatever_moment_its_poller_leaves(bench):
    delivered = []
    for turns in range(12):
        name = f"task{turns}"
        leaving = await bench.begin_poll()
        await bench.offer(name)
        for _ in range(turns):
            await asyncio.sleep(0)
        delivered.append(not leaving.cancel())
        began = now()
        assert await (leaving if delivered[-1] else bench.poll()) == name
        assert now() - began < 1
    assert (delivered[0], delivered[-1]) == (False, True)


@on_bench
async def test_a_task_that_starts_after_its_poller_left_is_handed_back(bench):
    bench.before_start.append(lambda: asyncio.sleep(5))
    await bench.offer("task")
    (await bench.begin_poll()).cancel()
    await asyncio.sleep(6)
    assert not bench.started
    assert await bench.poll() == "task"


@on_bench
async def test_a_task_is_kept_while_history_is_unavailable(bench):
    async def fail():
        raise Unavailable("The shard is moving.")

    await bench.poll()
    bench.before_start.append(fail)
    await bench.offer("task")
    began = now()
    with pytest.raises(Unavailable):
        await bench.poll()
    assert await bench.poll() == "task"
    assert now() - began < 1


@on_bench
async def test_a_worker_that_shuts_down_gets_empty_answers_even_to_late_polls(bench):
    stopping, staying = await bench.begin_poll(worker="stopping"), await bench.begin_poll(worker="staying")
    await bench.shut_down("stopping")
    await bench.offer("first", "second")
    assert (await stopping, await staying, await bench.poll("stopping")) == ("", "first", "")
    assert now() < 1


@on_bench
async def test_a_shutdown_ends_only_the_polls_of_the_queue_and_the_kinds_that_it_names(bench):
    waiting = await bench.begin_poll()
    await bench.shut_down("worker", task_queue="temporal-sys/worker-commands/default/key", sticky_task_queue="")
    await bench.shut_down("worker", task_queue_types=[WORKFLOW, NEXUS])
    await bench.shut_down("worker", namespace="other")
    await bench.offer("first", "second")
    assert (await waiting, await bench.poll()) == ("first", "second")


@on_bench
async def test_a_nexus_poll_waits_until_its_time_is_up_or_its_worker_stops(bench):
    await bench.offer("activity")
    assert (await bench.poll_nexus("worker"), now()) == ("", 60)
    waiting = asyncio.create_task(bench.poll_nexus("worker"))
    await asyncio.sleep(5)
    await bench.shut_down("worker", task_queue_types=[NEXUS])
    assert (await waiting, await bench.poll_nexus("worker"), now()) == ("", "", 65)


@on_bench
async def test_a_sticky_queue_takes_tasks_only_while_its_worker_has_polled_lately(bench):
    assert not await bench.offer_sticky("never polled")
    await bench.poll_sticky()
    await asyncio.sleep(9)
    assert await bench.offer_sticky("busy")
    await asyncio.sleep(2)
    assert not await bench.offer_sticky("gone")


@on_bench
async def test_a_stopped_workers_sticky_tasks_go_to_the_others(bench):
    await bench.poll_sticky()
    await bench.offer_sticky("waiting")
    await bench.shut_down("worker")
    await asyncio.sleep(0.1)
    assert bench.unstuck == ["waiting"]
    assert not await bench.offer_sticky("later")


@on_bench
async def test_pollers_are_sent_on_when_their_queue_moves(bench):
    poll = await bench.begin_poll()
    bench.change_members(owner=False)
    with pytest.raises(Moved):
        await poll
    with pytest.raises(Moved):
        await bench.offer("task")
