import asyncio

import pytest

import perdure

item = perdure.Signal[int]("item")
finish = perdure.Signal[None]("finish")
items = perdure.Query[[], list[int]]("items")
add = perdure.Update[[int], int]("add")


@perdure.activity
async def price(number: int) -> int:
    return number


@perdure.workflow
async def basket() -> list[int]:
    held: list[int] = []
    items.handler(lambda: held)
    perdure.Query("meddle").handler(lambda: perdure.upsert_memo({"a": 1}))

    @add.validator
    def positive(number: int) -> None:
        if number <= 0:
            raise ValueError("It must be positive")

    @add.handler
    async def on_add(number: int) -> int:
        if await price(number) == 13:
            raise perdure.ApplicationError("Unlucky")
        held.append(number)
        return sum(held)

    async def listen() -> None:
        async for number in item:
            held.append(number)

    listener = asyncio.create_task(listen())
    await finish.receive()
    await perdure.wait_until(lambda: not perdure.info().updates_running)
    listener.cancel()
    return held


@pytest.fixture
async def handle(env):
    await env.serve(basket, price)
    return await env.start(basket)


async def test_a_query_sees_earlier_signals_and_works_on_a_closed_run(handle):
    for number in range(5):
        await handle.signal(item, number)
        assert await handle.query(items) == list(range(number + 1))
    await handle.signal(finish)
    assert await handle.result() == await handle.query("items") == [0, 1, 2, 3, 4]


async def test_signals_with_one_key_are_delivered_once(handle):
    await asyncio.gather(*(handle.signal(item, 1, key="payment-7") for _ in range(5)))
    await handle.signal(item, 2, key="payment-8")
    await handle.signal(finish, key="payment-8")
    assert await handle.result() == [1, 2]


async def test_a_slash_in_a_name_or_a_key_makes_no_signal_pass_for_another(handle):
    await handle.signal("a/b", key="c")
    await handle.signal("a", key="b/c")
    signals = [event.workflow_execution_signaled_event_attributes for event in (await handle.history()).events]
    assert [each.signal_name for each in signals if each.signal_name] == ["a/b", "a"]


async def test_a_bad_query_fails_and_leaves_the_run_unharmed(handle):
    with pytest.raises(perdure.QueryFailed, match=r"no query total\. It has: items, meddle"):
        await handle.query("total")
    with pytest.raises(perdure.QueryFailed, match="may only read"):
        await handle.query("meddle")
    assert "await finish.receive()" in await handle.query("__stack_trace")
    await handle.signal(finish)
    assert await handle.result() == []


async def test_an_update_is_answered_or_fails(handle):
    assert await handle.update(add, 2) == 2
    with pytest.raises(perdure.UpdateFailed, match="Unlucky"):
        await handle.update(add, 13)
    assert sorted(await asyncio.gather(*(handle.update(add, 1) for _ in range(10)))) == list(range(3, 13))
    await handle.signal(finish)
    assert sum(await handle.result()) == 12
    perdure.check_replay(await handle.history(), [basket])


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("add", -1, "must be positive"), ("add", "one", "not a valid int"), ("remove", 1, "no update remove")],
)
async def test_a_rejected_update_leaves_no_trace(handle, name, value, reason):
    await handle.update(add, 1)
    before = len((await handle.history()).events)
    for _ in range(2):
        with pytest.raises(perdure.UpdateFailed, match=reason):
            await handle.update(name, value)
    assert len((await handle.history()).events) == before
    assert await handle.update(add, 2) == 3


async def test_a_workflow_signals_and_cancels_another(env, handle):
    @perdure.workflow
    async def meddler(target: str) -> str:
        await item.send(target, 9)
        await perdure.cancel_workflow(target)
        with pytest.raises(perdure.ApplicationError) as raised:
            await finish.send("nobody", None)
        return raised.value.message

    await env.serve(meddler, task_queue="other")
    assert "no open workflow with the id nobody" in await env.client.execute(meddler, handle.id, task_queue="other")
    with pytest.raises(perdure.WorkflowFailed, match="cancelled"):
        await handle.result()
    assert await handle.query(items) == [9]


async def test_a_start_with_a_signal_starts_once_and_signals_each_time(env):
    await env.serve(basket)
    first = await env.start(basket, id="shared", signal=(item, 1))
    second = await env.start(basket, id="shared", signal=(item, 2))
    assert first.run_id == second.run_id
    assert await first.query(items) == [1, 2]


async def test_megabytes_of_unread_signals_are_carried_over(env):
    blob = perdure.Signal[bytes]("blob")

    @perdure.workflow
    async def hoard(first: bool) -> list[int]:
        if first:
            await finish.receive()
            perdure.continue_as_new(False)
        return [len(each) for each in blob.drain()]

    await env.serve(hoard)
    handle = await env.start(hoard, True)
    for size in (1_900_000, 1_800_000):
        await handle.signal(blob, bytes(size))
    await handle.signal(finish)
    assert await env.result(handle) == [1_900_000, 1_800_000]


async def test_signals_that_race_a_run_that_continues_after_each_are_all_handled_once(env):
    @perdure.workflow
    async def tally(seen: list[int]) -> list[int]:
        seen = [*seen, await item.receive()]
        if len(seen) < 100:
            perdure.continue_as_new(seen)
        return seen

    async def send(numbers):
        for number in numbers:
            await handle.signal(item, number)

    await env.serve(tally)
    handle = await env.start(tally, [])
    await asyncio.gather(*(send(range(first, first + 25)) for first in range(0, 100, 25)))
    seen = await env.result(handle)
    assert sorted(seen) == list(range(100))
    assert [number for number in seen if number < 25] == list(range(25))
