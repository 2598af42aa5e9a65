"""Compensation and finally, however a run ends."""

import pytest

import perdure
from perdure_model.definition import TIMED_OUT

SAGA = """
%s
steps:
- {name: a, activity: {name: note, input: a}, compensate: {activity: {name: note, input: "undo ${steps.a.output}"}}}
- {name: skipped, when: "${false}", sleep: 1s, compensate: {activity: {name: note, input: undo skipped}}}
- name: each
  forEach: {items: [x, y, z], parallelism: 1}
  activity: {name: "${item == 'y' ? 'hold' : 'note'}", input: "${item}"}
  compensate: {activity: {name: note, input: "undo ${item} ${steps.each.output[index]}"}}
- {name: last, activity: {name: note, input: last}, compensate: {activity: {name: note, input: undo last}}}
- {name: trigger, dependsOn: [], waitForSignal: {name: break}}
- {name: break, when: "${steps.trigger.output}", fail: {message: Broken}}
finally:
- {name: tell, activity: {name: note, input: {outcome: "${run.outcome}", failure: "${run.failure}"}}}
"""
UNWOUND = ["a", "x", "holding y", "stopped y", "undo y null", "undo x x", "undo a"]


async def test_success_compensates_nothing(engine):
    engine.gate("y").set()
    handle = await engine.start(SAGA % "")
    await handle.signal("break", False)
    await engine.result(handle)
    assert engine.log == ["a", "x", "holding y", "z", "last", {"outcome": "Succeeded", "failure": None}]


async def test_a_failure_stops_other_steps_and_then_undoes_all_that_started_in_reverse(engine):
    handle = await engine.start(SAGA % "")
    await engine.sees("holding y")
    await handle.signal("break", True)
    assert (await engine.failure(handle)).message == "Step break failed: Broken"
    failure = {"message": "Broken", "type": "Failed", "step": "break"}
    assert engine.log == [*UNWOUND, {"outcome": "Failed", "failure": failure}]
    assert await engine.states(handle) == {
        "a": "Compensated",
        "skipped": "Skipped",
        "each": "Compensated",
        "last": "Pending",
        "trigger": "Succeeded",
        "break": "Failed",
        "tell": "Succeeded",
    }


async def test_cancellation(engine):
    handle = await engine.start(SAGA % "")
    await engine.sees("holding y")
    await handle.cancel()
    assert isinstance(await engine.failure(handle), perdure.Cancelled)
    assert engine.log == [*UNWOUND, {"outcome": "Cancelled", "failure": None}]


async def test_the_definitions_timeout(engine):
    handle = await engine.start("""
    timeout: 2s
    steps: [{name: a, waitForSignal: {name: never}, compensate: {activity: {name: note, input: undo}}}]
    finally: [{name: tell, activity: {name: note, input: "${run.outcome}: ${run.failure.message}"}}]
    """)
    assert (await engine.failure(handle)).type == TIMED_OUT
    assert engine.log == ["undo", "TimedOut: The steps took longer than 2s."]


async def test_cancellation_does_not_cut_compensation_or_finally_short(engine):
    handle = await engine.start("""
    steps: [{name: a, fail: {message: Broken}, compensate: {activity: {name: hold, input: undo}}}]
    finally: [{name: z, activity: {name: note, input: "${run.outcome}"}}]
    """)
    await engine.sees("holding undo")
    await handle.cancel()
    engine.gate("undo").set()
    assert (await engine.failure(handle)).message == "Step a failed: Broken"
    assert engine.log == ["holding undo", "Failed"]


async def test_a_child_compensates_before_its_parent(engine):
    handle = await engine.start(
        """
        steps:
        - name: a
          workflow: {definitionRef: {name: child}}
          compensate: {activity: {name: note, input: undo parent}}
        """,
        others={"child": "steps: [{name: a, activity: {name: hold, input: c}, compensate: {activity: {name: note}}}]"},
    )
    await engine.sees("holding c")
    await handle.cancel()
    await engine.failure(handle)
    assert engine.log == ["holding c", "stopped c", None, "undo parent"]


async def test_a_bad_output_is_compensated(engine):
    handle = await engine.start("""
    steps: [{name: a, activity: {name: note, input: 1}, compensate: {activity: {name: note, input: undo}}}]
    output: ${steps.a.output.missing}
    """)
    assert "output: ${steps.a.output.missing}: cannot look up" in (await engine.failure(handle)).message
    assert engine.log == [1, "undo"]


async def test_a_failure_in_finally_fails_the_run_but_not_the_rest_of_finally(engine):
    handle = await engine.start("""
    steps: [{name: a, sleep: 1ms, compensate: {activity: {name: note, input: undo}}}]
    finally: [{name: y, fail: {message: Broken}}, {name: z, activity: {name: note, input: "${steps.y.state}"}}]
    """)
    assert (await engine.failure(handle)).message == "Step y failed: Broken"
    assert engine.log == ["Failed"]


@pytest.mark.parametrize(("answer", "tries", "state"), [("retry", 2, "Compensated"), ("skip", 1, "Failed")])
async def test_a_failed_compensation_stalls_until_it_is_resolved(engine, answer, tries, state):
    handle = await engine.start("""
    steps:
    - {name: a, activity: {name: note, input: a}, compensate: {activity: {name: note, input: undo a}}}
    - name: b
      waitForSignal: {name: go}
      compensate: {activity: {name: refuse, args: [b, 1], retry: {maxAttempts: 1}}}
    - {name: c, fail: {message: Broken}}
    """)
    await handle.signal("perdure-resolve", "skip")
    await handle.signal("go")
    summary = await engine.summary(handle, lambda summary: summary.stalled)
    assert summary.stalled.startswith("The compensation of step b failed: no b. To go on, send the signal perdure-")
    assert engine.log == ["a", "refused b"]
    await handle.signal("perdure-resolve", "nonsense")
    await handle.signal("perdure-resolve", answer)
    assert (await engine.failure(handle)).message == "Step c failed: Broken"
    assert engine.log == ["a", *["refused b"] * tries, "undo a"]
    assert (await engine.summary(handle)).stalled is None
    assert (await engine.states(handle))["b"] == state
