"""Timers, children, continue-as-new, stalls and the client's view of them."""

import asyncio
import random
import uuid
from datetime import timedelta

import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

import perdure
from perdure.testing import RunStalled
from perdure_protocol import calls
from tests.support.processes import eventually

go = perdure.Signal[None]("go")


@perdure.activity
async def echo(value: str) -> str:
    return value


@perdure.workflow
async def waiter() -> str:
    await go.receive()
    return perdure.info().workflow_id


async def status_of(handle, wanted):
    async for status in handle.watch():
        if status.status == wanted:
            return status
    raise AssertionError(f"{handle.id} ended as {status.status}")


async def test_thirty_days_are_skipped(env):
    @perdure.workflow
    async def monthly() -> timedelta:
        began = perdure.now()
        await asyncio.sleep(timedelta(days=30).total_seconds())
        return perdure.now() - began

    await env.serve(monthly)
    assert (await env.execute(monthly)).days == 30


async def test_time_is_skipped_only_as_far_as_the_test_asks(env):
    @perdure.workflow
    async def daily() -> None:
        days = 0
        perdure.Query("days").handler(lambda: days)
        while True:
            await asyncio.sleep(86_400)
            days += 1

    await env.serve(daily)
    began = env.now()
    handle = await env.start(daily)
    assert await handle.query("days") == 0
    await env.sleep(timedelta(days=3, hours=1))
    assert (await handle.query("days"), (env.now() - began).days) == (3, 3)


async def test_time_chance_and_history_size_replay_exactly(env):
    @perdure.workflow
    async def observe() -> list[str]:
        seen = []
        perdure.Query("seen").handler(lambda: (random.random(), seen)[1])
        for _ in range(5):
            info = perdure.info()
            seen.append(await echo("") + f"{perdure.now()} {uuid.uuid4()} {info.history_length} {info.history_bytes}")
        return seen

    async with env.worker(observe, echo):
        handle = await env.start(observe)
        live = await handle.result()
    await env.serve(observe)
    assert await handle.query("seen") == live


async def test_children_complete_fail_and_clash(env):
    @perdure.workflow
    async def child(word: str) -> str:
        if word == "bad":
            raise perdure.ApplicationError("No such word")
        return f"{await echo(word)} of {perdure.info().parent_id}"

    @perdure.workflow
    async def parent() -> list[str]:
        outcomes = await asyncio.gather(child("one"), child("two"), child("bad"), return_exceptions=True)
        held = await waiter.options(id="held").start()
        with pytest.raises(perdure.AlreadyStarted):
            await waiter.options(id="held")()
        await go.send(held.id, None)
        assert isinstance(outcomes[2], perdure.ChildError)
        return [*outcomes[:2], outcomes[2].cause.message, await held.result()]

    await env.serve(parent, child, waiter, echo)
    assert await env.execute(parent, id="p") == ["one of p", "two of p", "No such word", "held"]


async def test_a_child_is_cancelled_with_its_caller_even_as_it_starts(env):
    @perdure.workflow
    async def parent() -> None:
        early = asyncio.create_task(waiter.options(id="early")())
        await asyncio.wait([early, asyncio.create_task(echo(""))], return_when=asyncio.FIRST_COMPLETED)
        early.cancel()
        await asyncio.wait([early])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(waiter.options(id="late")(), 60)
        await waiter.options(id="kept", on_parent_close="abandon").start()
        await waiter.options(id="ended").start()

    await env.serve(parent, waiter, echo)
    await env.execute(parent)
    await status_of(env.client.handle("ended"), "terminated")
    statuses = [(await env.client.handle(id).describe()).status for id in ("early", "late", "kept")]
    assert statuses == ["canceled", "canceled", "running"]


async def test_continue_as_new_keeps_the_header_memo_and_search_attributes_and_works_from_any_task(env):
    @perdure.workflow
    async def chain(left: int) -> list[object]:
        info = perdure.info()
        if not left:
            return [info.header, info.memo, info.search_attributes["TemporalChangeVersion"]]
        perdure.upsert_memo({f"step{left}": left, "dropped": None})
        perdure.upsert_search_attributes({"TemporalChangeVersion": [str(left)]})

        async def leave() -> None:
            perdure.continue_as_new(left - 1, header={"left": left})

        await asyncio.wait([asyncio.create_task(leave())])
        await go.receive()
        return []

    await env.serve(chain)
    handle = await env.start(chain, 2, header={"tenant": "a"}, memo={"dropped": 1})
    assert await env.result(handle) == [{"left": 1, "tenant": "a"}, {"step1": 1, "step2": 2}, ["1"]]
    assert (await handle.describe()).memo == {"step1": 1, "step2": 2}


async def test_a_run_is_retried_and_its_result_is_that_of_the_last_attempt(env):
    @perdure.workflow
    async def third_time() -> int:
        if perdure.info().attempt < 3:
            raise perdure.ApplicationError("Not yet")
        return perdure.info().attempt

    await env.serve(third_time)
    assert await env.execute(third_time, retry=perdure.RetryPolicy(initial_interval=3600)) == 3


async def test_a_bug_stalls_the_run_visibly_and_it_goes_on_when_the_code_is_fixed(env):
    def build(prices):
        @perdure.workflow
        async def quote() -> int:
            return prices[await echo("tea")]

        return quote

    async with env.worker(build({}), echo):
        handle = await env.start("quote")
        with pytest.raises(RunStalled, match="KeyError: 'tea'") as raised:
            await env.result(handle)
        assert "return prices[" in raised.value.__cause__.remote_traceback
        assert (await handle.describe()).status == "running"
    await env.serve(build({"tea": 3}))
    assert await handle.result() == 3


async def test_a_divergence_stalls_the_run_until_the_code_is_restored(env):
    @perdure.workflow(name="waiter")
    async def changed() -> str:
        return await echo("new")

    async with env.worker(waiter):
        handle = await env.start(waiter)
        await handle.query("__stack_trace")
    async with env.worker(changed, echo):
        await handle.signal(go)
        assert 'tried to "run the activity echo"' in str(await env.stall_of(handle))
    await env.serve(waiter)
    assert await handle.result() == handle.id


async def test_commands_that_the_server_refuses_stall_the_run_with_its_reason(env):
    @perdure.workflow
    async def bulky() -> None:
        await echo("")
        await echo("x" * 3_000_000)

    await env.serve(bulky, echo)
    assert "limit" in str(await env.stall_of(await env.start(bulky)))


async def test_an_unknown_type_stalls_and_input_of_the_wrong_type_fails(env):
    await env.serve(waiter)
    assert "no workflow waitr. It has: waiter" in str(await env.stall_of(await env.start("waitr")))
    with pytest.raises(perdure.WorkflowFailed, match="waiter was given 1 arguments, and takes at most 0"):
        await env.execute("waiter", 1)


async def test_a_client_in_a_workflow_is_refused(env):
    @perdure.workflow
    async def nosy() -> int:
        return await env.client.count()

    await env.serve(nosy)
    assert "may not use a Client" in str(await env.stall_of(await env.start(nosy)))


async def test_a_reset_run_replays_the_old_chance_and_then_draws_new(env):
    @perdure.workflow
    async def lottery() -> list[str]:
        first = str(uuid.uuid4())
        await echo(first)
        return [first, str(uuid.uuid4())]

    await env.serve(lottery, echo)
    handle = await env.start(lottery)
    before = await handle.result()
    events = (await handle.history()).events
    request = ResetWorkflowExecutionRequest(
        namespace="default",
        workflow_execution={"workflow_id": handle.id},
        workflow_task_finish_event_id=max(
            event.event_id for event in events if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
        ),
        request_id="reset",
    )
    await env.client.connection.call(calls.RESET, request)
    after = await env.result(env.client.handle(handle.id))
    assert (after[0] == before[0], after[1] == before[1]) == (True, False)


async def test_the_client_lists_suspends_terminates_and_applies_id_policies(env):
    await env.serve(waiter)
    handle = await env.start(waiter, id="a'b")
    with pytest.raises(perdure.AlreadyStarted):
        await env.start(waiter, id="a'b")
    assert (await env.start(waiter, id="a'b", if_running="use_existing")).run_id == handle.run_id

    async def listed():
        return [(run.id, run.status) async for run in env.client.list("WorkflowType = 'waiter'")]

    assert await eventually(listed) == [("a'b", "running")]
    await handle.suspend()
    await status_of(handle, "paused")
    await handle.resume()
    await handle.terminate("Enough")
    await handle.terminate()
    with pytest.raises(perdure.WorkflowFailed, match="terminated: Enough"):
        await handle.result()
    with pytest.raises(perdure.AlreadyStarted):
        await env.start(waiter, id="a'b", id_reuse="reject")
    with pytest.raises(perdure.NotFound):
        await env.client.handle("nobody").terminate()


async def test_a_run_that_outlasts_its_timeout_times_out(env):
    await env.serve(waiter)
    with pytest.raises(perdure.WorkflowFailed) as raised:
        await env.execute(waiter, timeout=timedelta(days=1))
    assert isinstance(raised.value.cause, perdure.TimedOut)


async def test_synchronous_code_uses_the_same_client(env):
    def script():
        client = perdure.block_on(perdure.Client.connect(env.address))
        handle = perdure.block_on(client.start(waiter, id="sync", task_queue=env.task_queue))
        perdure.block_on(handle.signal(go))
        last = list(perdure.block_on(handle.watch()))[-1]
        result = perdure.block_on(handle.result())
        perdure.block_on(client.close())
        return last.status, result

    await env.serve(waiter)
    assert await asyncio.to_thread(script) == ("completed", "sync")
