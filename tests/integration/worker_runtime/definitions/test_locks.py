"""Locks and semaphores around steps, and cached outputs."""

import pytest

import perdure
from perdure.definitions import run_limits
from perdure.testing import Environment
from perdure_model.resources.policy import PolicySpec, policy_request
from perdure_protocol.calls.admin import SET_POLICY
from tests.integration.worker_runtime.definitions.conftest import QUEUE, Engine, reset
from tests.support.processes import eventually

FIRST_TASK = 4
LOCKED = """
steps:
- name: g
  lock: {name: "db-${input.db}"}
  steps: [{name: a, activity: {name: hold, input: "${input.who}"}}]
  finally: [{name: tell, activity: {name: note, input: "end ${input.who}"}}]
"""


async def waiting(engine, who, db=1):
    handle = await engine.start(LOCKED, {"db": db, "who": who})
    await engine.summary(handle, lambda summary: summary.steps[0].waiting_for == "Lock")
    return handle


async def holding(engine, who, db=1):
    handle = await engine.start(LOCKED, {"db": db, "who": who})
    await engine.sees(f"holding {who}")
    return handle


async def test_runs_take_a_lock_in_turn_however_each_ends(engine):
    first = await holding(engine, "first")
    await holding(engine, "elsewhere", db=2)
    quitter, second, third, fourth = [await waiting(engine, who) for who in ("quitter", "second", "third", "fourth")]
    description = await engine.status(second)
    assert (description.reason, description.message) == ("WaitingForLock", "Step g: Waiting for the lock db-1.")
    await quitter.cancel()
    assert isinstance(await engine.failure(quitter), perdure.Cancelled)
    engine.gate("first").set()
    await engine.result(first)
    await engine.sees("holding second")
    await second.cancel()
    await engine.sees("holding third")
    await third.terminate()
    engine.gate("fourth").set()
    await engine.result(fourth)
    assert [entry for entry in engine.log if not entry.startswith("stopped")] == [
        *("holding first", "holding elsewhere", "end first"),
        *("holding second", "end second", "holding third", "holding fourth", "end fourth"),
    ]


async def test_a_limit_from_an_expression_is_checked(engine):
    handle = await engine.start("steps: [{name: a, set: 1, lock: {name: pool, limit: '${input}'}}]", "2")
    assert "from 1 to 1000, not '2'. Use int()." in (await engine.failure(handle)).message


@pytest.mark.parametrize("limit", ["2", "${int('2')}"])
async def test_a_semaphore_admits_its_limit(engine, limit):
    definition = """
    steps:
    - name: each
      forEach: {items: [a, b, c, d]}
      lock:
        name: pool
        limit: LIMIT
      activity: {name: hold, input: "${item}"}
    """
    handle = await engine.start(definition.replace("LIMIT", limit))
    await eventually(lambda: engine.running == 2)
    await engine.summary(handle)
    for name in "abcd":
        engine.gate(name).set()
    await engine.result(handle)
    assert (engine.most_running, len(engine.log)) == (2, 4)


async def test_a_timeout_covers_the_wait_and_what_never_began_is_not_compensated(engine):
    await holding(engine, "first")
    handle = await engine.start("""
    steps: [{name: a, lock: {name: db-1}, timeout: 100ms, set: 1, compensate: {activity: {name: note, input: undo}}}]
    """)
    assert (await engine.failure(handle)).type == "Timeout"
    assert engine.log == ["holding first"]


async def test_a_step_inside_a_lock_already_has_it(engine):
    assert (
        await engine.run("""
    steps: [{name: g, lock: {name: x}, steps: [{name: a, lock: {name: x}, set: 1}], output: "${steps.a.output}"}]
    output: ${steps.g.output}
    """)
        == 1
    )


async def test_a_step_whose_holder_is_ended_stops_and_fails(engine):
    handle = await holding(engine, "first")
    (holder,) = (await engine.run_status(handle)).description.pending_children
    await engine.client.handle(holder.workflow_id).terminate()
    assert (await engine.failure(handle)).type == "LockLost"
    assert engine.log == ["holding first", "stopped first", "end first"]


async def test_a_rerun_from_inside_a_lock_waits_for_the_lock(engine):
    engine.gate("source").set()
    source = await engine.start(LOCKED, {"db": 1, "who": "source"})
    await engine.result(source)
    other = await holding(engine, "other")
    engine.log.clear()
    rerun = await source.rerun("again", at="g/tell")
    await engine.summary(rerun, lambda summary: summary.steps[0].waiting_for == "Lock")
    engine.gate("other").set()
    await engine.result(other)
    await engine.result(rerun)
    assert engine.log == ["end other", "holding source", "end source"]


async def test_a_rerun_waits_for_the_lock_that_its_source_still_holds(engine):
    source = await holding(engine, "source")
    rerun = await source.rerun("again", at="g")
    await engine.summary(rerun, lambda summary: summary.steps[0].waiting_for == "Lock")
    engine.gate("source").set()
    await engine.result(source)
    await engine.result(rerun)
    assert engine.log == ["holding source", "end source"] * 2


async def test_a_reset_to_before_a_lock_releases_it(engine):
    source = await holding(engine, "source")
    again = await reset(engine.client, source, FIRST_TASK)
    await eventually(lambda: engine.log.count("holding source") == 2)
    engine.gate("source").set()
    await engine.result(again)


async def test_a_lock_is_not_under_the_limit_of_the_run_that_takes_it(engine):
    policy = PolicySpec.model_validate({"concurrency": [{"name": "one", "maxRunning": 1}]})
    await engine.client.connection.call(SET_POLICY, policy_request("WorkflowPolicy", "default", "turns", policy))
    definition = "{steps: [{name: a, lock: {name: x}, workflow: {name: shout, input: a}}], output: '${steps.a.output}'}"
    assert await engine.run(definition) == "A"


async def test_a_reset_into_a_lock_takes_it_again(engine):
    engine.gate("source").set()
    source = await engine.start(LOCKED, {"db": 1, "who": "source"})
    await engine.result(source)
    events = (await source.history()).events
    tell = [e.activity_task_scheduled_event_attributes for e in events if e.user_metadata.summary.data == b'"g/tell"']
    engine.log.clear()
    again = await reset(engine.client, source, tell[0].workflow_task_completed_event_id)
    await engine.result(again)
    assert engine.log[-2:] == ["holding source", "end source"]


async def test_a_long_run_continues_as_new_between_its_locks(engine, monkeypatch):
    monkeypatch.setattr(run_limits, "LONG_HISTORY_EVENTS", 60)
    handle = await engine.start("""
    steps:
    - name: each
      forEach: {items: "${lists.range(9)}", parallelism: 3}
      lock: {name: x}
      steps: [{name: a, activity: {name: note, input: "${item}"}}, {name: b, activity: {name: note, input: "${item}"}}]
    """)
    await engine.result(handle)
    assert engine.log[::2] == engine.log[1::2] and sorted(engine.log[::2]) == list(range(9))
    assert len(await engine.histories(handle)) > 1


CACHED = """
steps:
- name: a
  cache: {key: {id: "${input}"}, maxAge: 1h}
  activity: {name: note, input: "${input}%s"}
output: ${steps.a.output}
"""


async def test_an_output_is_reused_by_the_same_step_with_the_same_key_until_it_is_old():
    async with Environment() as env:
        engine = Engine(env.client)
        await env.serve(*engine.activities(), task_queue=QUEUE)
        results = [await engine.run(CACHED % edit, key) for edit, key in [("", "x"), ("", "x"), ("", "z"), ("!", "x")]]
        assert (results, engine.log) == (["x", "x", "z", "x!"], ["x", "z", "x!"])
        await env.sleep(3601)
        assert [await engine.run(CACHED % "", "x") for _ in range(2)] == ["x", "x"]
        assert engine.log == ["x", "z", "x!", "x"]


async def test_neither_a_failure_nor_what_may_be_compensated_is_reused(engine):
    flaky = "steps: [{name: a, cache: {key: 1}, retry: {maxAttempts: 1}, activity: {name: refuse, args: [a, 1]}}]"
    with pytest.raises(perdure.WorkflowFailed):
        await engine.run(flaky)
    await engine.run(flaky)
    await engine.run(flaky)
    assert engine.log == ["refused a"] * 2
    engine.log.clear()
    for _ in range(2):
        await engine.run("""
        templates: [{name: t, activity: {name: note, input: done}, compensate: {activity: {name: note}}}]
        steps: [{name: a, cache: {key: 1}, use: {template: t}}]
        """)
    assert engine.log == ["done", "done"]


async def test_with_a_lock_only_one_item_computes_a_key(engine):
    result = await engine.run("""
    steps: [{name: a, forEach: {items: [1, 2, 3]}, lock: {name: x}, cache: {key: 1}, activity: {name: note, input: 5}}]
    output: ${steps.a.output}
    """)
    assert (result, engine.log) == ([5, 5, 5], [5])
