"""Matching holds a bounded part of the backlog, and History has the rest."""

import asyncio

from perdure_matching.partition import WINDOW
from perdure_protocol import calls
from perdure_protocol.errors import NotFound
from tests.unit.matching.bench import QUEUE, now, numbered, on_bench


@on_bench
async def test_a_backlog_past_the_window_is_served_whole_and_in_order(bench):
    names = numbered("old", 3 * WINDOW)
    await bench.offer(*names)
    taken = await bench.take(WINDOW // 2)
    await bench.offer("newcomer")
    taken += await bench.take(len(names) + 1 - len(taken))
    assert taken == [*names, "newcomer"]


@on_bench
async def test_no_more_than_the_window_is_held(bench):
    await bench.offer(*numbered("gone", 3 * WINDOW))
    bench.waiting.clear()
    tried = []

    async def count():
        tried.append(None)
        raise NotFound("Gone.")

    bench.before_start = [count] * 3 * WINDOW
    assert await bench.poll() == ""
    assert len(tried) == WINDOW


@on_bench
async def test_a_new_owner_asks_history_for_what_waits(bench):
    bench.schedule("a", "b")
    assert await bench.take(2) == ["a", "b"]
    assert now() < 1


@on_bench
async def test_a_lost_offer_is_found_by_the_sweep(bench):
    poll = await bench.begin_poll()
    bench.schedule("lost")
    assert await poll == "lost"


@on_bench
async def test_a_lost_offer_is_found_at_once_when_hosts_change(bench):
    poll = await bench.begin_poll()
    bench.schedule("lost")
    bench.change_members(owner=True)
    assert await poll == "lost"
    assert now() < 1


@on_bench
async def test_a_task_that_no_longer_waits_is_passed_over(bench):
    await bench.offer("cancelled", "wanted")
    del bench.waiting["cancelled"]
    assert await bench.poll() == "wanted"


@on_bench
async def test_a_description_counts_the_whole_backlog(bench):
    await bench.offer(*numbered("task", WINDOW + 501))
    await bench.poll("ada")
    await asyncio.sleep(7.5)
    described = await bench.call(calls.DESCRIBE_PARTITION, QUEUE)
    assert described.stats.approximate_backlog_count == WINDOW + 500
    assert described.stats.approximate_backlog_age.seconds == 7
    assert described.stats.tasks_add_rate > described.stats.tasks_dispatch_rate > 0
    assert [poller.identity for poller in described.pollers] == ["ada"]
