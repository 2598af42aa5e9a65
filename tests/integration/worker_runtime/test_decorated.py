"""An async function under an ordinary decorator is awaited."""

import asyncio
import functools

import pytest

import perdure


def plain(function):
    @functools.wraps(function)
    def call(*args):
        return function(*args)

    return call


def without_wraps(function):
    return lambda *args: function(*args)


def blocking(function):
    @functools.wraps(function)
    def call(*args):
        return asyncio.run(function(*args))

    return call


class Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    async def __call__(self, *args):
        return await self.__wrapped__(*args)


@pytest.mark.parametrize("decorator", [plain, without_wraps, blocking, Counted])
async def test_a_decorated_activity_is_awaited(env, decorator):
    @perdure.activity(name="send")
    @decorator
    async def send(desk: int) -> str:
        await asyncio.sleep(0)
        return f"sent to desk {desk}"

    @perdure.workflow
    async def post() -> str:
        return await send(4)

    await env.serve(post, send)
    assert await env.execute(post) == await post() == "sent to desk 4"


async def test_a_decorated_activity_can_be_cancelled(env):
    began = asyncio.Event()

    @perdure.activity(cancellation="wait")
    @plain
    async def hold() -> None:
        began.set()
        await asyncio.Event().wait()

    @perdure.workflow
    async def holder() -> None:
        await hold()

    await env.serve(holder, hold)
    handle = await env.start(holder)
    await began.wait()
    await handle.cancel()
    with pytest.raises(perdure.WorkflowFailed) as raised:
        await env.result(handle)
    assert isinstance(raised.value.cause, perdure.Cancelled)


@pytest.mark.parametrize("decorator", [plain, Counted])
async def test_a_decorated_workflow_and_update_handler_are_awaited(env, decorator):
    double = perdure.Update("double")

    @perdure.workflow
    @decorator
    async def doubler() -> list[int]:
        answers = []

        @double.handler
        @decorator
        async def handle(number: int) -> int:
            answers.append(number * 2)
            return answers[-1]

        await perdure.wait_until(lambda: answers)
        return answers

    await env.serve(doubler)
    handle = await env.start(doubler)
    assert await handle.update(double, 4) == 8
    assert await env.result(handle) == [8]
