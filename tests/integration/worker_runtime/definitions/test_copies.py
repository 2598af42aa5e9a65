"""What runs again after a rerun or a reset has an identity of its own, and the time that it had."""

import pytest

import perdure
from perdure.definitions import run_limits
from perdure.testing import Environment
from perdure_protocol.errors import InvalidArgument
from tests.integration.worker_runtime.definitions.conftest import QUEUE, Engine, reset
from tests.support.processes import eventually

FIRST_TASK = 4
HOLDS = {"child": "steps: [{name: a, activity: {name: hold, input: child}}]"}


async def child_ids(handle):
    events = (await handle.history()).events
    ids = [event.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id for event in events]
    return sorted(filter(None, ids))


async def test_a_rerun_of_an_open_source_starts_children_of_its_own(engine):
    source = await engine.start(
        """
        steps:
        - {name: each, forEach: {items: [1, 2]}, workflow: {definitionRef: {name: child}}}
        - {name: sibling, dependsOn: [], workflow: {definitionRef: {name: child}}}
        """,
        others=HOLDS,
    )
    await eventually(lambda: engine.running == 3)
    rerun = await source.rerun("again", at="each")
    await eventually(lambda: engine.running == 6)
    engine.gate("child").set()
    await engine.result(source)
    await engine.result(rerun)
    assert await child_ids(rerun) == ["again-each-0", "again-each-1", "again-sibling"]


async def test_a_rerun_of_a_rerun_renames_default_ids_only(engine):
    source = await engine.start("""
    steps:
    - {name: first, workflow: {name: shout, input: a}}
    - {name: own, workflow: {name: shout, input: a, workflowId: my-own}}
    """)
    await engine.result(source)
    second = await source.rerun("second", at="own")
    await engine.result(second)
    assert await child_ids(second) == sorted([f"{source.id}-first", "my-own"])
    third = await second.rerun("third", at="first")
    await engine.result(third)
    assert await child_ids(third) == ["my-own", "third-first"]


async def test_a_rerun_starts_again_a_child_that_the_sources_failure_canceled(engine):
    source = await engine.start(
        """
        steps:
        - {name: sibling, workflow: {definitionRef: {name: child}}}
        - {name: pause, dependsOn: [], waitForSignal: {name: go}}
        - {name: flaky, activity: {name: refuse, args: [a, 1], retry: {maxAttempts: 1}}}
        """,
        others=HOLDS,
    )
    await engine.sees("holding child")
    await source.signal("go")
    await engine.failure(source)
    engine.gate("child").set()
    rerun = await source.rerun("again", at="flaky")
    await engine.result(rerun)
    assert "again-sibling" in await child_ids(rerun)


async def test_a_reset_does_not_reuse_the_id_of_a_child(engine):
    handle = await engine.start("steps: [{name: call, workflow: {definitionRef: {name: child}}}]", others=HOLDS)
    await engine.sees("holding child")
    ids = await child_ids(handle)
    for count in (2, 3):
        new = await reset(engine.client, handle, FIRST_TASK)
        await eventually(lambda: engine.log.count("holding child") == count)  # noqa: B023
        ids += await child_ids(new)
    engine.gate("child").set()
    await engine.result(new)
    assert len(set(ids)) == 3


async def test_the_input_of_a_built_in_step_cannot_be_replaced(engine):
    source = await engine.start("steps: [{name: call, http: {url: '${input}'}}]", "not a url")
    await engine.failure(source)
    with pytest.raises(InvalidArgument, match="input cannot be replaced"):
        await source.rerun("again", at="call", args=[{}])


@perdure.activity(retry=perdure.RetryPolicy(initial_interval=0.001))
async def key_of_each_attempt():
    info = perdure.activity_info()
    keys = [*info.heartbeat_details, info.idempotency_key]
    if len(keys) < 2:
        perdure.heartbeat(*keys)
        raise ConnectionError
    return keys


@perdure.workflow
async def own_id():
    return perdure.info().workflow_id


@perdure.workflow
async def identities():
    return [*await key_of_each_attempt.options(summary="key")(), await own_id.options(summary="child")()]


async def test_keys_and_ids_in_code_are_new_in_a_copy_and_kept_in_a_retry():
    async with Environment() as env:
        await env.serve(identities, own_id, key_of_each_attempt)
        source = await env.start(identities)
        first = await source.result()
        from_child = await (await source.rerun("from-child", at="child")).result()
        from_key = await (await source.rerun("from-key", at="key")).result()
        after_reset = await (await reset(env.client, source, FIRST_TASK)).result()
    runs = [first, from_key, after_reset]
    assert all(key == retried for key, retried, _ in runs)
    assert len({key for key, _, _ in runs}) == 3
    assert len({child for _, _, child in [*runs, from_child]}) == 4


async def test_a_rerun_has_the_time_that_its_source_had_left(monkeypatch):
    monkeypatch.setattr(run_limits, "LONG_HISTORY_EVENTS", 60)
    async with Environment() as env:
        engine = Engine(env.client)
        await env.serve(*engine.activities(), task_queue=QUEUE)
        source = await engine.start("""
        timeout: 1h
        steps:
        - {name: before, sleep: 20m}
        - {name: flaky, activity: {name: refuse, args: [a, 1], retry: {maxAttempts: 1}}}
        - {name: each, forEach: {items: "${lists.range(20)}", parallelism: 1}, activity: {name: note}}
        - {name: after, sleep: 30m}
        - {name: too-long, sleep: 30m}
        """)
        await engine.failure(source)
        await env.sleep(86400)
        rerun = await source.rerun("again", at="flaky")
        began = env.now()
        await engine.failure(rerun)
        latest = env.client.handle("again")
        assert len(await engine.histories(latest)) > 1
        assert list((await engine.states(latest)).values())[-2:] == ["Succeeded", "Cancelled"]
        assert round(((await latest.describe()).close_time - began).total_seconds() / 60) == 40
