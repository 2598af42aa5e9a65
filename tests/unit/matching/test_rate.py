import asyncio

import pytest

from tests.unit.matching.bench import now, numbered, on_bench


@on_bench
async def test_the_limit_is_for_the_queue_and_not_for_each_worker(bench):
    await bench.offer(*numbered("task", 100))
    await asyncio.gather(*(bench.take(25, worker=str(number), rate=5) for number in range(4)))
    assert not bench.waiting
    assert now() == pytest.approx(20, abs=0.5)


@on_bench
async def test_an_idle_queue_saves_up_no_burst(bench):
    await bench.poll(rate=1)
    await bench.offer(*numbered("task", 11))
    began = now()
    await bench.take(11, rate=1)
    assert now() - began == pytest.approx(10, abs=0.5)


@on_bench
async def test_a_limit_of_zero_holds_tasks_until_a_poller_lifts_it(bench):
    await bench.offer("held")
    assert await bench.poll(rate=0) == ""
    assert await bench.poll() == "held"


@on_bench
async def test_a_raised_limit_applies_at_once(bench):
    await bench.offer("first", "second")
    assert await bench.poll(rate=0.001) == "first"
    assert await bench.poll(rate=100) == "second"
    assert now() < 1
