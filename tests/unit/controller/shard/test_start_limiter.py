import asyncio

import pytest

from perdure_controller.shard.start_limiter import StartLimiter
from perdure_protocol.errors import ResourceExhausted
from perdure_protocol.limits import WAITING_STARTS
from tests.support.virtual_time import run_in_virtual_time


async def limiter_that_has_seen(steps_per_start, backlog):
    start_limiter = StartLimiter(64)
    for _ in range(50):
        ticket = await start_limiter.enter()
        for _ in range(steps_per_start):
            start_limiter.observe_commit(5, 11)
        start_limiter.leave(ticket)
    start_limiter.observe_backlog(backlog)
    return start_limiter


async def arrive(start_limiter, count):
    starts = [asyncio.create_task(start_limiter.enter()) for _ in range(count)]
    await asyncio.sleep(0.001)
    return starts


def admitted(starts):
    return sum(start.done() and not start.cancelled() for start in starts)


@pytest.mark.parametrize(("steps", "backlog", "turns"), [(0, 0, 64), (100, 0, 64), (0, 2000, 64), (100, 2000, 2)])
def test_starts_give_way_only_to_a_busy_host_that_has_a_backlog(steps, backlog, turns):
    async def scene():
        assert admitted(await arrive(await limiter_that_has_seen(steps, backlog), 100)) == turns

    run_in_virtual_time(scene())


def test_starts_come_in_again_once_the_backlog_has_gone():
    async def scene():
        start_limiter = await limiter_that_has_seen(100, 2000)
        starts = await arrive(start_limiter, 100)
        await asyncio.sleep(1)
        start_limiter.leave(starts[0].result())
        await asyncio.sleep(0.001)
        assert admitted(starts) == 65

    run_in_virtual_time(scene())


def test_the_excess_is_refused_and_a_caller_who_leaves_loses_no_turn():
    async def scene():
        start_limiter = await limiter_that_has_seen(0, 0)
        starts = await arrive(start_limiter, 64 + WAITING_STARTS)
        with pytest.raises(ResourceExhausted, match="already waiting"):
            await start_limiter.enter()
        starts[64].cancel()
        start_limiter.leave(starts[0].result())
        starts[65].cancel()
        await asyncio.sleep(0.001)
        assert admitted(starts[64:]) == 1 and starts[66].done()

    run_in_virtual_time(scene())


def test_a_caller_who_leaves_makes_room_at_once():
    async def scene():
        start_limiter = await limiter_that_has_seen(0, 0)
        starts = await arrive(start_limiter, 64 + WAITING_STARTS)
        starts[-1].cancel()
        await asyncio.sleep(0.001)
        (newcomer,) = await arrive(start_limiter, 1)
        assert not newcomer.done()

    run_in_virtual_time(scene())
