import asyncio
import threading
import time
from datetime import datetime, timedelta
from decimal import Decimal

import pydantic
import pytest

import perdure
from tests.support.processes import eventually

once = perdure.RetryPolicy(max_attempts=1)


def calling(activity, *args):
    @perdure.workflow
    async def caller():
        return await activity(*args)

    return caller


async def outcome_of(env, activity, *args, serving=None):
    workflow = calling(activity, *args)
    await env.serve(workflow, serving or activity)
    return await env.execute(workflow)


async def failure_of(env, activity, *args, serving=None):
    with pytest.raises(perdure.WorkflowFailed) as raised:
        await outcome_of(env, activity, *args, serving=serving)
    assert isinstance(raised.value.cause, perdure.ActivityError)
    return raised.value.root_cause


class Invoice(pydantic.BaseModel):
    total: Decimal
    due: datetime


async def test_arguments_and_results_keep_their_types(env):
    @perdure.activity
    def extend(invoice: Invoice, by: timedelta) -> Invoice:
        assert threading.current_thread() is not threading.main_thread()
        return Invoice(total=invoice.total * 2, due=invoice.due + by)

    @perdure.workflow
    async def bill(invoice: Invoice) -> Invoice:
        return await extend(invoice, by=timedelta(days=1))

    await env.serve(bill, extend)
    billed = await env.execute(bill, Invoice(total=Decimal("0.10"), due=datetime(2030, 1, 1)))
    assert billed == Invoice(total=Decimal("0.20"), due=datetime(2030, 1, 2))


async def test_retries_share_an_idempotency_key_and_resume_from_the_last_heartbeat(env):
    seen = []

    @perdure.activity(retry=perdure.RetryPolicy(initial_interval=timedelta(hours=1)))
    async def flaky() -> None:
        info = perdure.activity_info()
        seen.append((info.attempt, info.heartbeat_details, info.idempotency_key))
        perdure.heartbeat(info.attempt * 10)
        if info.attempt < 3 and len(seen) < 4:
            raise ConnectionError

    @perdure.workflow
    async def twice() -> None:
        await flaky()
        await flaky()

    await env.serve(twice, flaky)
    await env.execute(twice)
    key, other_key = seen[0][2], seen[3][2]
    assert seen == [(1, [], key), (2, [10], key), (3, [20], key), (1, [], other_key)]
    assert key != other_key


async def test_a_failure_reaches_the_client_with_its_type_message_cause_and_traceback(env):
    @perdure.activity(retry=perdure.RetryPolicy(non_retryable_errors=[ValueError]))
    def parse() -> None:
        raise ValueError("Bad card") from KeyError("number")

    with pytest.raises(perdure.WorkflowFailed, match="activity parse failed: ValueError: Bad card") as raised:
        await outcome_of(env, parse)
    error = raised.value.cause.cause
    assert (error.type, error.message, error.cause.type) == ("ValueError", "Bad card", "KeyError")
    assert 'raise ValueError("Bad card")' in error.remote_traceback


@perdure.activity
async def square(number: int) -> int:
    return number * number


async def test_an_activity_that_raises_what_is_no_exception_fails_all_the_same(env):
    @perdure.activity(retry=once)
    async def stand_in() -> None:
        pytest.fail("Not to be called")

    assert (await failure_of(env, stand_in)).message == "Not to be called"


async def test_input_of_the_wrong_type_fails_without_retries(env):
    error = await failure_of(env, perdure.activity_named("square"), "three", serving=square)
    assert (error.type, error.non_retryable) == ("InvalidInput", True)


@pytest.mark.parametrize(
    ("result", "reason"), [(5, "not a valid str"), ("x" * 3_000_000, "limit")], ids=["type", "size"]
)
async def test_a_result_that_cannot_be_recorded_fails_without_retries(env, result, reason):
    @perdure.activity
    async def answer() -> str:
        return result

    assert reason in (await failure_of(env, answer)).message


async def test_an_activity_that_no_worker_has_fails_with_those_that_it_does_have(env):
    error = await failure_of(env, perdure.activity_named("cube", retry=once), serving=square)
    assert "no activity cube. It has: square" in error.message


async def test_signalling_from_an_activity_is_refused_with_the_right_pattern(env):
    @perdure.activity
    async def notify() -> None:
        await env.client.handle("other").signal("done")

    error = await failure_of(env, notify)
    assert error.type == "SignalFromActivity"
    assert "Return to the workflow, and signal from there" in error.message


@pytest.mark.parametrize("option", ["timeout", "heartbeat_timeout"])
async def test_an_attempt_that_times_out_is_stopped(env, option):
    stopped = asyncio.Event()

    @perdure.activity(retry=once, **{option: 0.3})
    async def hang() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    error = await failure_of(env, hang)
    assert error.kind == {"timeout": "start_to_close", "heartbeat_timeout": "heartbeat"}[option]
    await stopped.wait()


@pytest.mark.parametrize("kind", ["async", "threaded"])
async def test_cancelling_a_run_reaches_its_activity(env, kind):
    reasons = []

    async def waits() -> None:
        reasons.append(None)
        try:
            await asyncio.Event().wait()
        finally:
            reasons.append(perdure.activity_info().stop_reason)

    def works() -> None:
        reasons.append(None)
        try:
            while True:
                perdure.heartbeat()
                time.sleep(0.01)
        finally:
            reasons.append(perdure.activity_info().stop_reason)

    activity = perdure.activity(cancellation="wait")(waits if kind == "async" else works)
    workflow = calling(activity)
    await env.serve(workflow, only="workflows")
    await env.serve(activity, only="activities")
    handle = await env.start(workflow)
    await eventually(lambda: reasons)
    await handle.cancel()
    with pytest.raises(perdure.WorkflowFailed) as raised:
        await handle.result()
    assert isinstance(raised.value.cause, perdure.Cancelled)
    assert reasons == [None, "cancelled"]


async def test_an_activity_can_be_replaced(env):
    assert await outcome_of(env, square, 3, serving=square.implemented_by(lambda number: -number)) == -3


async def test_an_activity_on_another_queue_is_called_by_name(env):
    workflow = calling(perdure.activity_named("square", returns=int, task_queue="maths"), 4)
    await env.serve(workflow)
    await env.serve(square, task_queue="maths")
    assert await env.execute(workflow) == 16
