import asyncio

import pytest

from tests.unit.matching.harness import now, numbered, with_harness


@with_harness
async def test_the_limit_is_for_the_queue_and_not_for_each_worker(harness):
    await harness.offer(*numbered("task", 100))
    await asyncio.gather(*(harness.take(25, worker=str(number), rate=5) for number in range(4)))
    assert not harness.waiting
    assert now() == pytest.approx(20, abs=0.5)


@with_harness
async def test_an_idle_queue_saves_up_no_burst(harness):
    await harness.poll(rate=1)
    await harness.offer(*numbered("task", 11))
    began = now()
    await harness.take(11, rate=1)
    assert now() - began == pytest.approx(10, abs=0.5)


@with_harness
async def test_a_limit_of_zero_holds_tasks_until_a_poller_lifts_it(harness):
    await harness.offer("held")
    assert await harness.poll(rate=0) == ""
    assert await harness.poll() == "held"


@with_harness
async def test_a_raised_limit_applies_at_once(harness):
    await harness.offer("first", "second")
    assert await harness.poll(rate=0.001) == "first"
    assert await harness.poll(rate=100) == "second"
    assert now() < 1
