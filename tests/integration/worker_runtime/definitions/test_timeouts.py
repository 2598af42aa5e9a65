"""A timeout ends a step that does not stop when it is asked to."""

import asyncio
import contextlib

import pytest

import perdure
from perdure.definitions import action_runner
from perdure.testing import Environment
from perdure_model.definition import TIMED_OUT
from tests.integration.worker_runtime.definitions.conftest import QUEUE, Engine


@perdure.workflow
async def stubborn():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()


@pytest.fixture
async def skipping():
    """An engine that skips time."""
    async with Environment() as env:
        engine = Engine(env.client)
        await env.serve(stubborn, *engine.activities(), task_queue=QUEUE)
        yield engine


async def child_status(engine, handle):
    return (await engine.client.handle(f"{handle.id}-call").describe()).status


async def seconds_taken(handle):
    described = await handle.describe()
    return (described.close_time - described.start_time).total_seconds()


def calling(child, where, timeout):
    """With the timeout on the definition, on the step or on the attempt."""
    at = dict.fromkeys(["definition", "step", "attempt"], "") | {where: f"timeout: {timeout},"}
    return f"{{{at['definition']} steps: [{{name: call, {at['step']} workflow: {{{at['attempt']} {child}}}}}]}}"


@pytest.mark.parametrize("child", ["name: no-such-type", "name: shout, taskQueue: nobody"])
@pytest.mark.parametrize(("where", "kind"), [("step", "Timeout"), ("attempt", "Timeout"), ("definition", TIMED_OUT)])
async def test_a_child_that_no_worker_takes_is_canceled_at_once(engine, child, where, kind):
    handle = await engine.start(calling(child, where, "200ms"))
    assert (await engine.failure(handle)).type == kind
    assert await child_status(engine, handle) == "canceled"


async def test_a_cancellation_does_not_wait_for_a_child_that_no_worker_takes(engine):
    handle = await engine.start("steps: [{name: call, workflow: {name: shout, taskQueue: nobody}}]")
    await engine.summary(handle)
    await handle.cancel()
    assert isinstance(await engine.failure(handle), perdure.Cancelled)


@pytest.mark.parametrize(
    ("where", "child", "minutes"),
    [
        ("step", "name: stubborn", 70),
        ("definition", "name: stubborn", 70),
        ("attempt", "name: stubborn, gracePeriod: 2h", 180),
    ],
)
async def test_a_child_that_does_not_stop_is_ended_after_its_grace_period(skipping, where, child, minutes):
    handle = await skipping.start(calling(child, where, "1h"))
    assert (await skipping.failure(handle)).type in ("Timeout", TIMED_OUT)
    assert await child_status(skipping, handle) == "timed_out"
    assert await seconds_taken(handle) // 60 == minutes


async def test_a_child_compensates_within_its_grace_period(skipping):
    child = "steps: [{name: a, sleep: 1d, compensate: {sleep: 5m}}]\nfinally: [{name: z, activity: {name: note}}]"
    handle = await skipping.start(calling("definitionRef: {name: child}", "step", "1h"), others={"child": child})
    assert (await skipping.failure(handle)).type == "Timeout"
    assert (await child_status(skipping, handle), skipping.log) == ("canceled", [None])


async def test_the_definitions_timeout_does_not_limit_finally(skipping):
    handle = await skipping.start(
        """
        timeout: 1m
        steps: [{name: a, sleep: 1d}]
        finally: [{name: call, workflow: {definitionRef: {name: slow}}}]
        """,
        others={"slow": "steps: [{name: a, sleep: 1h}]"},
    )
    assert (await skipping.failure(handle)).type == TIMED_OUT
    assert await child_status(skipping, handle) == "completed"


async def test_the_definitions_timeout_leaves_an_activity_that_does_not_stop(engine, monkeypatch):
    monkeypatch.setattr(action_runner, "MAX_GRACE_SECONDS", 0.1)

    @perdure.activity
    async def deaf():
        engine.log.append("began")
        while not engine.gate("end").is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await engine.gate("end").wait()

    async with perdure.Worker(engine.client, task_queue="deaf", activities=[deaf], grace=0):
        try:
            handle = await engine.start("""
            timeout: 2s
            steps:
            - {name: a, activity: {name: deaf, taskQueue: deaf}, compensate: {activity: {name: note, input: undo}}}
            """)
            assert (await engine.failure(handle)).type == TIMED_OUT
            assert engine.log == ["began", "undo"]
        finally:
            engine.gate("end").set()


def job_activities(**bodies):
    """Stand-ins for what the cluster would do: by default, nothing."""

    async def nothing(*args):
        return ""

    verbs = ("create", "wait", "stop")
    return [perdure.activity(name=f"perdure.job.{verb}")(bodies.get(verb, nothing)) for verb in verbs]


JOB = "job: {template: {spec: {containers: [{name: main}]}}}"


async def test_a_job_that_cannot_be_stopped_times_out_and_is_not_retried():
    created = []

    async def create(name, template, seconds):
        created.append(name)
        return "uid"

    async def unreachable(*args):
        raise perdure.ApplicationError("The API server is away")

    async with Environment() as env:
        engine = Engine(env.client)
        await env.serve(*job_activities(create=create, wait=unreachable, stop=unreachable), task_queue=QUEUE)
        job = JOB.replace("job: {", "job: {timeout: 1m, retry: {}, ")
        handle = await engine.start(f"steps: [{{name: a, {job}}}]")
        failure = await engine.failure(handle)
        assert (failure.type, len(created), await seconds_taken(handle) // 60) == ("Timeout", 1, 2)
        assert "may not have stopped" in failure.message


async def test_a_steps_timeout_ends_a_stall_over_a_vanished_job():
    async def vanished(name, uid):
        raise perdure.ApplicationError("It is gone", type="JobVanished", non_retryable=True)

    async with Environment() as env:
        engine = Engine(env.client)
        await env.serve(*job_activities(wait=vanished), task_queue=QUEUE)
        handle = await engine.start(f"steps: [{{name: a, timeout: 1h, {JOB}}}]")
        assert "Timed out waiting for a person" in (await engine.failure(handle)).message
