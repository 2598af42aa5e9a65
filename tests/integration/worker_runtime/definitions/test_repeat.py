"""`repeat`, and groups and loops that outlast one history."""

import pytest

import perdure
from perdure.definitions import run_limits
from perdure.testing import Environment
from tests.integration.worker_runtime.definitions.conftest import QUEUE, Engine, summaries


@pytest.fixture
def short_histories(monkeypatch):
    monkeypatch.setattr(run_limits, "LONG_HISTORY_EVENTS", 60)


async def test_each_item_repeats_on_its_own_output(engine):
    handle = await engine.start("""
    steps:
    - {name: goal, set: 6}
    - name: count
      forEach: {items: [2, 5]}
      activity: {name: add, args: ["${iteration == 0 ? 0 : steps.count.output}", "${item}"]}
      repeat: {until: "${steps.count.output >= steps.goal.output}"}
    output: ${steps.count.output}
    """)
    assert await engine.result(handle) == [6, 10]
    assert sorted(await summaries(handle)) == [*(f"count[0]#{n}" for n in range(3)), "count[1]#0", "count[1]#1"]


async def test_reaching_the_limit_fails_the_step(engine):
    handle = await engine.start("steps: [{name: a, activity: {name: note}, repeat: {until: '${false}', limit: 3}}]")
    failure = await engine.failure(handle)
    assert (failure.type, failure.message) == (
        "RepeatLimit",
        "Step a failed: ${false} was still false after 3 iterations.",
    )
    assert len(engine.log) == 3
    assert (await engine.summary(handle)).steps[0].progress == "#2"


async def test_iterations_are_spaced_and_the_timeout_covers_them_all(short_histories):
    async with Environment() as env:
        engine = Engine(env.client)
        await env.serve(*engine.activities(), task_queue=QUEUE)
        began = env.now()
        handle = await engine.start("""
        steps:
        - {name: poll, timeout: 10h30m, activity: {name: note}, repeat: {until: "${false}", every: 1h, limit: 0}}
        """)
        with pytest.raises(perdure.WorkflowFailed) as failed:
            await handle.result()
        assert failed.value.cause.type == "Timeout"
        assert len(engine.log) == 11
        assert len(await engine.histories(handle)) > 2
        assert round(((await handle.describe()).close_time - began).total_seconds() / 60) == 630


async def test_a_rerun_begins_at_an_iteration(engine):
    source = await engine.start("""
    steps:
    - {name: a, steps: [{name: b, activity: {name: note, input: "${iteration}"}}], repeat: {until: "${iteration == 3}"}}
    """)
    await engine.result(source)
    await engine.result(await source.rerun("again", at="a#2"))
    assert engine.log == [0, 1, 2, 3, 2, 3]


NESTED = """
templates:
- name: pair
  steps:
  - {name: a, activity: {name: note, input: "${input}"}, compensate: {activity: {name: note, input: "undo ${input}"}}}
  - {name: b, activity: {name: add, args: ["${steps.a.output}", 0]}}
  output: ${steps.b.output}
  finally: [{name: tell, activity: {name: note, input: "end ${input}"}}]
steps:
- name: each
  forEach: {items: "${lists.range(5)}", parallelism: %d}
  repeat: {until: "${iteration == 2}"}
  steps: [{name: call, use: {template: pair, input: "${10 * item + iteration}"}}]
  output: ${steps.call.output}
- {name: end, when: "${input}", fail: {message: Broken}}
output: ${steps.each.output}
"""
NUMBERS = [10 * item + iteration for item in range(5) for iteration in range(3)]


@pytest.mark.parametrize("parallelism", [1, 4])
@pytest.mark.parametrize("fails", [False, True])
async def test_nested_work_runs_once_across_runs(engine, short_histories, parallelism, fails):
    handle = await engine.start(NESTED % parallelism, fails)
    if fails:
        await engine.failure(handle)
    else:
        assert await engine.result(handle) == [2, 12, 22, 32, 42]
    expected = [*NUMBERS, *(f"end {n}" for n in NUMBERS), *(f"undo {n}" for n in NUMBERS if fails)]
    assert sorted(engine.log, key=str) == sorted(expected, key=str)
    assert len(await engine.histories(handle)) > 3


async def test_a_group_keeps_its_attempts_across_runs(engine, short_histories):
    handle = await engine.start("""
    steps:
    - name: g
      retry: {maxAttempts: 4, initialInterval: 1ms}
      steps:
      - {name: a, forEach: {items: [1, 2, 3, 4, 5, 6], parallelism: 1}, activity: {name: note}}
      - {name: b, fail: {message: Broken}}
    """)
    await engine.failure(handle)
    assert len(engine.log) == 24
    assert len(await engine.histories(handle)) > 2


async def test_groups_that_a_new_run_never_enters_are_still_cleaned_up(engine, short_histories):
    """In one of these runs, the failing item is the first work after continue-as-new."""
    definition = """
    steps:
    - name: work
      forEach: {items: "${lists.range(20)}", parallelism: 1}
      activity: {name: add, args: [0, "${1 / (item - input)}"]}
    - name: open
      dependsOn: []
      steps: [{name: inner, steps: [{name: wait, sleep: 1h, compensate: {activity: {name: note, input: undo}}}]}]
      finally: [{name: tell, activity: {name: note, input: "${group.outcome}"}}]
    """
    for failing_item in range(7, 13):
        engine.log.clear()
        await engine.failure(await engine.start(definition, failing_item))
        assert engine.log == ["undo", "Cancelled"]


async def test_a_run_does_not_continue_as_new_while_a_cancelled_group_cleans_up(engine, short_histories):
    handle = await engine.start("""
    steps:
    - name: g
      steps: [{name: wait, sleep: 1h}]
      finally: [{name: tell, forEach: {items: "${lists.range(15)}", parallelism: 1}, activity: {name: note, input: 1}}]
    - {name: end, dependsOn: [], sleep: 10ms, finally: [{name: x, fail: {message: Broken}}]}
    - {name: never, activity: {name: note, input: never}}
    """)
    assert (await engine.failure(handle)).message == "Step end/x failed: Broken"
    assert engine.log == [1] * 15
