"""A run continues as new before its history is full. Here "full" is brought down to 100 events."""

import pytest

import perdure
from perdure.definitions import run_limits
from perdure_protocol import limits

ITEMS = list(range(80))


@pytest.fixture(autouse=True)
def short_histories(monkeypatch):
    monkeypatch.setattr(run_limits, "LONG_HISTORY_EVENTS", 100)


@pytest.mark.parametrize("parallelism", [1, 10])
async def test_each_item_runs_once(engine, parallelism):
    definition = f"""
    steps:
    - {{name: before, activity: {{name: add, args: [0, 1000]}}}}
    - name: each
      forEach: {{items: "${{input}}", parallelism: {parallelism}}}
      activity: {{name: note, input: "${{item + steps.before.output}}"}}
    output: ${{steps.each.output}}
    """
    handle = await engine.start(definition, ITEMS)
    assert await engine.result(handle) == sorted(engine.log) == [item + 1000 for item in ITEMS]
    histories = await engine.histories(handle)
    assert len(histories) > 1
    assert max(len(history.events) for history in histories) < 100 + 6 * parallelism + 20


async def test_waits_and_signals_carry_over(engine):
    definition = """
    steps:
    - {name: each, forEach: {items: "${input}", parallelism: 1}, activity: {name: note, input: "${item}"}}
    - {name: early, waitForSignal: {name: early}}
    - {name: late, dependsOn: [], forEach: {items: [a, b]}, waitForSignal: {name: late, timeout: 1h}}
    output: ["${steps.early.output}", "${steps.late.output.sort()}", "${run.runId}"]
    """
    handle = await engine.start(definition, ITEMS)
    await handle.signal("early", "first")
    await handle.signal("late", 1)
    await engine.sees(ITEMS[-1])
    await handle.signal("late", 2)
    early, late, run_id = await engine.result(handle)
    assert (early, late) == ("first", [1, 2])
    last, *_, first = await engine.histories(handle)
    assert run_id == first.events[0].workflow_execution_started_event_attributes.original_execution_run_id
    timers = [e.timer_started_event_attributes.start_to_fire_timeout.ToMilliseconds() for e in last.events]
    assert 3_400_000 < max(timers) < 3_600_000


UNDONE = """
steps:
- name: each
  forEach: {items: "${input}", parallelism: 1}
  activity: {name: note, input: "${item}"}
  compensate: {activity: {name: note, input: "undo ${steps.each.output[index]}"}}
- {name: end, %s}
finally: [{name: tell, activity: {name: note, input: "${run.outcome}"}}]
"""
THERE_AND_BACK = [*ITEMS[:40], *(f"undo {item}" for item in reversed(ITEMS[:40]))]


async def test_a_cancelled_run_compensates_across_runs_and_ends_cancelled(engine):
    handle = await engine.start(UNDONE % "sleep: 1h", ITEMS[:40])
    await engine.summary(handle, lambda summary: summary.steps[1].state == "Running")
    await handle.cancel()
    assert isinstance(await engine.failure(handle), perdure.Cancelled)
    assert engine.log == [*THERE_AND_BACK, "Cancelled"]


async def test_a_retry_of_the_execution_starts_from_the_beginning_and_attempts_run_out(engine):
    retry = {"maximum_attempts": 2, "initial_interval": {"nanos": 1_000_000}}
    handle = await engine.start(UNDONE % "fail: {message: Broken}", ITEMS[:40], retry_policy=retry)
    assert (await engine.failure(handle)).message == "Step end failed: Broken"
    assert engine.log == [*THERE_AND_BACK, "Failed"] * 2


async def test_a_run_that_is_too_large_to_carry_over_goes_on(engine, monkeypatch):
    monkeypatch.setattr(run_limits, "_MAX_PROGRESS_BYTES", 10)
    definition = "steps: [{name: each, forEach: {items: '${input}'}, activity: {name: note, input: '${item}'}}]"
    handle = await engine.start("{" + definition + ", output: '${size(input)}'}", ITEMS)
    assert await engine.result(handle) == len(engine.log) == len(ITEMS)
    assert len(await engine.histories(handle)) == 1


async def test_items_that_never_wait_do_not_hold_the_worker(engine, monkeypatch):
    monkeypatch.setattr(run_limits, "LONG_HISTORY_EVENTS", limits.HISTORY_EVENTS)
    handle = await engine.start("""
    steps: [{name: each, forEach: {items: "${lists.range(20000)}"}, when: "${item < 0}", sleep: 1h}]
    """)
    await engine.result(handle)
    assert sum(e.HasField("workflow_task_completed_event_attributes") for e in (await handle.history()).events) > 5


async def test_parallel_steps_keep_within_the_limit_on_pending_activities(engine, monkeypatch):
    monkeypatch.setattr(run_limits, "_MAX_PENDING", 3)
    step = "dependsOn: [], forEach: {items: [1, 2, 3]}, activity: {name: hold, input: '${item}'}"
    handle = await engine.start(f"steps: [{{name: a, {step}}}, {{name: b, {step}}}]")
    await engine.summary(handle)
    assert len((await handle.describe()).activities) == 3
    for item in (1, 2, 3):
        engine.gate(item).set()
    await engine.result(handle)
    assert len(engine.log) == 6
