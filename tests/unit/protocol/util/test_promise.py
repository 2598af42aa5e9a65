import asyncio

import pytest

from perdure_protocol.errors import NotFound
from perdure_protocol.util.promise import Miss, Promise, as_promise, attempt, rejected, resolved
from perdure_protocol.util.timeouts import Timeouts
from tests.support.virtual_time import run_in_virtual_time


def test_steps_run_in_order_as_soon_as_the_promise_is_settled():
    promise, seen = Promise(), []
    promise.then(lambda value: value + 1).always(seen.append).then(seen.append)
    assert seen == []
    promise.resolve(1)
    promise.resolve(5)
    assert seen == [None, 2]


def test_an_error_skips_to_the_next_step_that_takes_errors():
    seen = []
    rejected(NotFound("gone")).then(seen.append).catch(lambda error: error.message).then(seen.append)
    assert seen == ["gone"]


def test_later_steps_wait_for_a_promise_that_a_step_returns():
    inner, seen = Promise(), []
    resolved(1).then(lambda _: inner).then(seen.append)
    assert seen == []
    inner.resolve(2)
    assert seen == [2]


def test_cancelling_reaches_the_promise_that_is_being_waited_for():
    seen = []
    inner = Promise(lambda: seen.append("stopped"))
    resolved(1).then(lambda _: inner).then(seen.append).always(lambda error: seen.append(type(error))).cancel()
    inner.resolve(2)
    assert seen == ["stopped", asyncio.CancelledError]


def test_a_failure_in_the_last_step_is_logged_and_does_not_reach_whoever_settled_it(caplog):
    promise = Promise()
    promise.then(lambda value: 1 / value)
    promise.resolve(0)
    assert "ZeroDivisionError" in caplog.text


async def test_a_plain_function_takes_no_task_unless_it_misses():
    cache, tasks = {}, len(asyncio.all_tasks())

    async def load():
        cache["key"] = "value"

    def read():
        if "key" not in cache:
            raise Miss(load)
        return resolved(len(asyncio.all_tasks()) - tasks)

    assert await attempt(read) == 1
    assert await attempt(read) == 0


async def test_cancelling_the_awaiting_task_cancels_the_coroutine_behind_the_promise():
    began, ended = asyncio.Event(), asyncio.Event()

    async def work():
        began.set()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    waiting = asyncio.ensure_future(as_promise(work()))
    await began.wait()
    waiting.cancel()
    await ended.wait()
    assert waiting.cancelled()


@pytest.mark.parametrize("seconds", [0, 0.002, 0.1, 0.5, 1.99, 2, 60, 600])
def test_a_timeout_is_never_early_and_little_late(seconds):
    async def scene():
        loop, timeouts = asyncio.get_running_loop(), Timeouts()
        await asyncio.sleep(0.0137)
        began, fired = loop.time(), []

        def cancelled():
            fired.append("cancelled")

        del timeouts.add(seconds, cancelled)[cancelled]
        timeouts.add(seconds, lambda: fired.append(loop.time() - began))
        await asyncio.sleep(seconds + 1)
        (waited,) = fired
        assert seconds <= waited <= seconds + min(seconds / 8, 0.25)

    run_in_virtual_time(scene())
