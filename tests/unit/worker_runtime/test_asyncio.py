"""Ordinary asyncio in a workflow, with no server."""

import asyncio
import contextvars
import gc
from asyncio import wait_for

import pytest

import perdure
from tests.support.histories import Recorder

go = perdure.Signal[int]("go")


def call(name, **options):
    return perdure.activity_named(name, **options)()


def test_gather_schedules_in_order_and_keeps_the_order_of_results():
    @perdure.workflow
    async def both():
        return await asyncio.gather(call("a"), call("b"))

    with Recorder(both) as run:
        assert run.task() == ["a", "b"]
        assert run.complete("b", 2).task() == []
        assert run.complete("a", 1).task() == ["completed"]
        assert run.result == [1, 2]


def test_as_completed_starts_in_the_order_given_and_yields_in_the_order_of_completion():
    names = [f"step{index}" for index in range(30)]

    @perdure.workflow
    async def each():
        return [await one for one in asyncio.as_completed([call(name) for name in names])]

    with Recorder(each) as run:
        assert run.task() == names
        for name in reversed(names):
            run.complete(name, name)
        run.task()
        assert run.result == names[::-1]


def test_a_task_group_cancels_in_creation_order_and_its_failure_ends_the_run():
    names = [f"step{index}" for index in range(30)]

    @perdure.workflow
    async def group():
        async with asyncio.TaskGroup() as tasks:
            for name in ["first", *names]:
                tasks.create_task(call(name))

    with Recorder(group) as run:
        run.task()
        assert run.fail("first").task() == [*(f"cancel {name}" for name in names), "failed"]
        assert run.closing.fail_workflow_execution_command_attributes.failure.cause.message == "It broke"


@pytest.mark.parametrize(
    ("cancellation", "commands"),
    [("request", ["cancel slow", "next"]), ("wait", ["cancel slow"]), ("abandon", ["next"])],
)
def test_a_timeout_cancels_an_activity_as_its_option_says(cancellation, commands):
    @perdure.workflow
    async def bounded():
        try:
            await wait_for(call("slow", cancellation=cancellation), 5)
        except TimeoutError:
            await call("next")

    with Recorder(bounded) as run:
        assert run.task() == ["timer 5", "slow"]
        assert run.fire().task() == commands


def test_a_timeout_that_is_not_reached_cancels_its_timer_and_one_that_never_waits_leaves_no_trace():
    @perdure.workflow
    async def bounded():
        async with asyncio.timeout(60):
            await asyncio.sleep(0)
        async with asyncio.timeout(5):
            await call("quick")

    with Recorder(bounded) as run:
        assert run.task() == ["timer 5", "quick"]
        assert run.complete("quick").task() == ["cancel timer", "completed"]


def test_a_cancelled_workflow_can_clean_up():
    @perdure.workflow
    async def tidy():
        try:
            await asyncio.sleep(100)
        finally:
            await call("clean")

    with Recorder(tidy) as run:
        run.task()
        assert run.cancel().task() == ["cancel timer", "clean"]
        assert run.complete("clean").task() == ["canceled"]


def test_the_code_sees_all_three_signals_of_a_task_although_the_first_lets_it_end():
    @perdure.workflow
    async def collect():
        seen = []

        async def listen():
            async for value in go:
                seen.append(value)

        listener = asyncio.create_task(listen())
        await perdure.wait_until(lambda: seen)
        listener.cancel()
        await call(f"saw {seen}")

    with Recorder(collect) as run:
        run.task()
        assert run.signal("go", 1).signal("go", 2).signal("go", 3).task() == ["saw [1, 2, 3]"]
    perdure.check_replay(run.history, [collect])


def test_a_signal_that_meets_a_timeout_is_kept_and_one_of_the_wrong_type_is_skipped(caplog):
    @perdure.workflow
    async def late():
        with pytest.raises(TimeoutError):
            await wait_for(go.receive(), 1)
        return go.drain()

    with Recorder(late) as run:
        run.task()
        run.fire().signal("go", "seven").signal("go", 7).task()
        assert run.result == [7]
    assert "Skipped a signal go" in caplog.text


def test_a_condition_still_holds_when_each_waiter_resumes():
    @perdure.workflow
    async def share():
        stock = []

        async def take():
            await perdure.wait_until(lambda: stock)
            return stock.pop()

        takers = asyncio.gather(take(), take())
        stock.append(await go.receive())
        stock.append(await go.receive())
        return await takers

    with Recorder(share) as run:
        run.task()
        assert run.signal("go", 1).task() == []
        run.signal("go", 2).task()
        assert run.result == [1, 2]


def test_a_bug_in_a_task_that_nothing_awaits_is_logged_at_once(caplog):
    async def buggy():
        raise KeyError("total")

    @perdure.workflow
    async def forgetful():
        forgotten = asyncio.create_task(buggy())
        await asyncio.gather(buggy(), return_exceptions=True)
        await perdure.sleep(5, summary="Cooling off")
        forgotten.cancel()

    with Recorder(forgetful) as run:
        assert run.task() == ["timer 5"]
        assert [record.exc_info[0] for record in caplog.records] == [KeyError]
        assert run.fire().task() == ["completed"]


def test_putting_a_run_away_calls_no_activity_then_or_later():
    called = []

    @perdure.activity
    def release():
        called.append("release")

    async def holding():
        try:
            yield
        finally:
            await release()

    @perdure.workflow
    async def stubborn():
        async for _ in holding():
            while True:
                try:
                    await asyncio.sleep(100)
                except BaseException:
                    await asyncio.wait([asyncio.ensure_future(release())])

    with Recorder(stubborn) as run:
        run.task()
    del run
    gc.collect()
    assert called == []


def test_a_dropped_run_unwinds_each_task_in_its_own_context():
    variable, seen = contextvars.ContextVar("variable", default="unset"), []

    async def hold(value):
        token = variable.set(value)
        try:
            await go.receive()
        finally:
            seen.append(variable.get())
            variable.reset(token)
            seen.append(variable.get())

    @perdure.workflow
    async def holding() -> None:
        await asyncio.gather(hold("first"), hold("second"))

    run = Recorder(holding)
    run.task()
    run.executor.discard()
    assert seen == ["first", "unset", "second", "unset"]


async def test_outside_a_workflow_both_decorators_give_plain_calls():
    @perdure.activity
    def double(number: int) -> int:
        return number * 2

    @perdure.workflow
    async def quadruple(number: int) -> int:
        return await double(await double(number))

    assert double(2) == 4
    assert await quadruple(2) == 8


async def test_outside_a_workflow_asyncio_is_the_standard_one():
    Recorder(perdure.workflow(asyncio.sleep), 0).executor.discard()
    assert type(asyncio.TaskGroup()) is asyncio.TaskGroup
    assert type(asyncio.Semaphore()) is asyncio.Semaphore
    assert await wait_for(asyncio.gather(asyncio.sleep(0.001, "a")), timeout=60) == ["a"]
