"""`set`, groups, and how steps depend on the way that others ended."""

import pytest

import perdure
from perdure.definitions import groups, steps
from tests.integration.worker_runtime.definitions.conftest import summaries

ONCE = "retry: {maxAttempts: 1}"


async def test_set_gives_a_value_and_needs_no_task_of_its_own(engine):
    handle = await engine.start(
        """
        steps:
        - {name: a, set: {total: "${input.n * 2}", text: "n=${input.n}", data: "${input.text}"}}
        - {name: falsy, set: false}
        - {name: each, forEach: {items: [1, 2]}, set: "${item + steps.a.output.total}"}
        output: ["${steps.a.output}", "${steps.falsy.output}", "${steps.each.output}"]
        """,
        {"n": 2, "text": "${input}"},
    )
    assert await engine.result(handle) == [{"total": 4, "text": "n=2", "data": "${input}"}, False, [5, 6]]
    assert sum(e.HasField("workflow_task_completed_event_attributes") for e in (await handle.history()).events) == 1


async def test_a_groups_steps_see_the_item_each_other_and_the_steps_around_them(engine):
    handle = await engine.start("""
    steps:
    - {name: base, set: 100}
    - name: outer
      forEach: {items: [1, 2, 3]}
      when: "${item != 2}"
      steps:
      - {name: row, activity: {name: add, args: ["${item * 10}", "${steps.base.output}"]}}
      - name: inner
        forEach: {items: [1, 2]}
        steps: [{name: cell, activity: {name: add, args: ["${steps.row.output}", "${item + steps.base.output}"]}}]
        output: ${steps.cell.output}
      output: {index: "${index}", cells: "${steps.inner.output}"}
    - {name: silent, steps: [{name: row, set: 1}]}
    output: ["${steps.outer.output}", "${steps.silent.output}"]
    """)
    rows = [{"index": 0, "cells": [211, 212]}, None, {"index": 2, "cells": [231, 232]}]
    assert await engine.result(handle) == [rows, None]
    assert {"outer[0]/row", "outer[2]/inner[1]/cell"} < set(await summaries(handle))


async def test_a_failure_names_its_path_and_ends_the_groups_from_the_inside_out(engine):
    handle = await engine.start("""
    steps:
    - {name: first, set: 1, compensate: {activity: {name: note, input: undo first}}}
    - name: outer
      forEach: {items: [x]}
      compensate: {activity: {name: note, input: undo outer}}
      steps:
      - name: done
        steps:
        - name: a
          forEach: {items: [1, 2], parallelism: 1}
          set: "${item * 2}"
          compensate: {activity: {name: note, input: "undo ${steps.a.output[index]}"}}
        finally: [{name: tell, activity: {name: note, input: "done ${group.outcome}"}}]
      - {name: bad, steps: [{name: b, fail: {message: Broken, type: Odd}}]}
      finally: [{name: tell, activity: {name: note, input: "outer ${group.outcome} ${group.failure.step}"}}]
    finally: [{name: last, activity: {name: note, input: "${run.failure}"}}]
    """)
    failure = await engine.failure(handle)
    assert (failure.message, failure.type) == ("Step outer[0]/bad/b failed: Broken", "Odd")
    seen = {"message": "Broken", "type": "Odd", "step": "outer", "path": "outer[0]/bad/b"}
    assert engine.log == ["done Succeeded", "undo 4", "undo 2", "outer Failed bad", "undo outer", "undo first", seen]
    statuses = {step.name: (step.state, step.message) for step in (await engine.summary(handle)).steps}
    assert statuses["outer"] == ("Failed", "outer[0]/bad/b: Broken")
    assert statuses["outer/bad/b"] == ("Failed", "Broken")
    assert statuses["outer/done/a"] == ("Compensated", None)


async def test_a_group_is_retried_after_its_compensations(engine):
    result = await engine.run(f"""
    steps:
    - name: twice
      retry: {{initialInterval: 1ms}}
      steps:
      - {{name: a, activity: {{name: note, input: a}}, compensate: {{activity: {{name: note, input: undo}}}}}}
      - {{name: b, activity: {{name: refuse, args: [b, 1]}}, {ONCE}}}
      output: ${{steps.b.output}}
    output: ${{steps.twice.output}}
    """)
    assert (result, engine.log) == ("b", ["a", "refused b", "undo", "a", "refused b"])


async def test_a_groups_timeout_stops_its_steps_and_runs_its_finally(engine):
    result = await engine.run("""
    steps:
    - name: slow
      timeout: 200ms
      continueOnError: true
      steps: [{name: a, sleep: 1h, compensate: {activity: {name: note, input: undo}}}]
      finally: [{name: tell, activity: {name: note, input: "${group.outcome}"}}]
    output: ${steps.slow.error}
    """)
    assert (result["type"], result["message"]) == ("Timeout", "The step took longer than its timeout of 0.2s")
    assert engine.log == ["undo", "TimedOut"]


async def test_a_cancellation_does_not_interrupt_a_groups_finally_and_is_not_lost(engine):
    handle = await engine.start("""
    steps:
    - name: g
      continueOnError: true
      steps: [{name: a, fail: {message: Broken}}]
      finally: [{name: slow, activity: {name: hold, input: cleanup}}, {name: end, activity: {name: note, input: end}}]
    - {name: never, activity: {name: note, input: never}}
    """)
    await engine.sees("holding cleanup")
    await handle.cancel()
    engine.gate("cleanup").set()
    assert isinstance(await engine.failure(handle), perdure.Cancelled)
    assert engine.log == ["holding cleanup", "end"]


async def test_any_step_takes_finally_and_a_failure_there_fails_the_step(engine):
    handle = await engine.start("""
    steps:
    - name: a
      forEach: {items: [1]}
      activity: {name: add, args: ["${item}", 1]}
      finally: [{name: tell, activity: {name: note, input: "${[group.outcome, steps.a.output, item]}"}}]
    - {name: b, activity: {name: note, input: "${steps.a.output}"}, finally: [{name: c, fail: {message: Late}}]}
    """)
    assert (await engine.failure(handle)).message == "Step b/c failed: Late"
    assert engine.log == [["Succeeded", 2, 1], [2]]


async def test_the_timeout_of_a_step_with_finally_covers_all_its_iterations(engine):
    handle = await engine.start("""
    steps:
    - {name: a, set: 1, timeout: 50ms, repeat: {until: "${false}", every: 1h}, finally: [{name: b, set: 1}]}
    """)
    assert (await engine.failure(handle)).type == "Timeout"


async def test_a_failure_deep_in_groups_keeps_its_activitys_traceback(engine):
    step = f"{{name: a, activity: {{name: refuse, input: a}}, {ONCE}}}"
    handle = await engine.start(f"steps: [{{name: g, steps: [{{name: h, steps: [{step}]}}]}}]")
    assert isinstance((await engine.failure(handle)).cause, perdure.ActivityError)


async def test_the_summary_counts_the_steps_inside_a_loop(engine):
    handle = await engine.start("""
    steps:
    - name: each
      forEach: {items: [1, 2, 3]}
      steps: [{name: a, set: 1}, {name: b, waitForSignal: {name: "go-${item}"}}, {name: c, set: 1}]
    """)
    await handle.signal("go-2")
    summary = await engine.summary(handle, lambda summary: summary.steps[0].items == "1/3")
    assert (summary.finished, summary.total) == (0, 1)
    assert [(step.name, step.state, step.progress, step.waiting_for) for step in summary.steps] == [
        ("each", "Running", "1/3", None),
        ("each/a", "Succeeded", "x3", None),
        ("each/b", "Running", "x1", "Signal"),
        ("each/c", "Succeeded", "", None),
    ]
    assert (await engine.status(handle)).message == "Step each/b: Waiting for the signal go-3."


async def test_a_rerun_begins_at_a_group_or_at_a_step_inside_one(engine):
    source = await engine.start("""
    steps:
    - {name: before, activity: {name: note, input: before}}
    - name: each
      forEach: {items: [x, z], parallelism: 1}
      steps:
      - {name: a, activity: {name: note, input: "${item}"}}
      - {name: b, workflow: {name: shout, input: "${item}"}}
    """)
    await engine.result(source)
    for number, (at, ran) in enumerate({"each": "xz", "each/b": "z", "each[1]": "z", "each[1]/b": ""}.items()):
        engine.log.clear()
        await engine.result(await source.rerun(f"again{number}", at=at))
        assert engine.log == list(ran)
        assert await engine.client.handle(f"again{number}-each.1.b").result() == "Z"


async def test_a_step_depends_on_how_another_ended(engine):
    handle = await engine.start("""
    steps:
    - {name: test, fail: {message: Red}, continueOnError: true}
    - {name: lint, dependsOn: [], when: "${false}", set: 1}
    - {name: ship, dependsOn: [test.Succeeded], set: 1}
    - {name: tell, dependsOn: [test.Failed], set: 1}
    - {name: either, dependsOn: [lint.Succeeded, lint.Skipped, test], set: 1}
    - {name: both, dependsOn: [lint.Succeeded, test.Failed], set: 1}
    """)
    await engine.result(handle)
    states = await engine.states(handle)
    assert [states[name] for name in ("ship", "tell", "either", "both")] == ["Skipped", *["Succeeded"] * 2, "Skipped"]


async def test_without_fail_fast_other_branches_go_on_and_the_run_then_fails(engine):
    handle = await engine.start("""
    failFast: false
    steps:
    - name: a
      forEach: {items: [1, 2, 3], parallelism: 2}
      steps: [{name: x, when: "${item == 1}", fail: {message: Red}}, {name: wait, sleep: 1h}]
    - {name: needs-a, activity: {name: note, input: never}}
    - {name: on-red, dependsOn: [a.Failed], activity: {name: note, input: "${steps.a.error.message}"}}
    - {name: b, dependsOn: [], activity: {name: hold, input: b}}
    - {name: needs-b, activity: {name: note, input: after b}}
    """)
    await engine.sees("Red", "holding b")
    engine.gate("b").set()
    assert (await engine.failure(handle)).message == "Step a[0]/x failed: Red"
    assert sorted(engine.log) == ["Red", "after b", "holding b"]
    assert (await engine.states(handle))["needs-a"] == "Pending"


async def test_without_fail_fast_every_item_runs_and_the_step_then_fails(engine):
    handle = await engine.start(f"""
    steps:
    - name: each
      forEach: {{items: [1, 0, 2], parallelism: 1, failFast: false}}
      activity: {{name: note, input: "${{2 / item}}"}}
      {ONCE}
    - {{name: never, activity: {{name: note, input: never}}}}
    """)
    assert (await engine.failure(handle)).message.startswith("Step each failed: item 1: ")
    assert engine.log == [2, 1]


@pytest.mark.parametrize(
    ("condition", "attempts"), [("error.type == 'Odd' && attempt < 3", 3), ("error.exitCode == 2", 1)]
)
async def test_a_retry_has_a_condition(engine, condition, attempts):
    handle = await engine.start(f"""
    steps:
    - name: g
      retry: {{maxAttempts: 10, initialInterval: 1ms, when: "${{{condition}}}"}}
      steps: [{{name: a, activity: {{name: note}}}}, {{name: b, fail: {{message: Broken, type: Odd}}}}]
    """)
    await engine.failure(handle)
    assert len(engine.log) == attempts


@pytest.mark.parametrize(("longest", "attempts"), [("1h", 3), ("10ms", 1)])
async def test_a_retrys_condition_sees_the_steps_variables_and_how_long_the_attempt_took(engine, longest, attempts):
    definition = """
    steps:
    - {name: most, set: 3}
    - name: g
      forEach: {items: ["${input}"]}
      retry:
        maxAttempts: 10
        initialInterval: 1ms
        when: ${attempt < steps.most.output && attemptDuration < duration(item)}
      steps: [{name: a, activity: {name: note}}, {name: b, sleep: 20ms}, {name: c, fail: {message: Broken}}]
    """
    assert "Broken" in (await engine.failure(await engine.start(definition, longest))).message
    assert len(engine.log) == attempts


async def test_step_defaults_apply_to_the_steps_that_set_none(engine):
    handle = await engine.start("""
    stepDefaults: {timeout: 77s, retry: {maxAttempts: 5, initialInterval: 1ms}}
    steps:
    - {name: a, activity: {name: refuse, args: [a, 4]}}
    - {name: b, activity: {name: refuse, input: b}, retry: {maxAttempts: 1}, timeout: 99s, continueOnError: true}
    - {name: c, steps: [{name: d, activity: {name: note, input: d}}, {name: e, fail: {message: Once}}]}
    """)
    await engine.failure(handle)
    assert engine.log == ["refused a"] * 5 + ["refused b", "d"]
    scheduled = [event.activity_task_scheduled_event_attributes for event in (await handle.history()).events]
    assert [each.start_to_close_timeout.seconds for each in scheduled if each.activity_id] == [77, 99, 77]


async def test_an_output_that_meets_fail_when_fails_its_step_and_is_not_cached(engine):
    definition = """
    steps:
    - {name: most, set: 2}
    - name: each
      forEach: {items: [1, 3], parallelism: 1}
      activity: {name: note, input: "${item}"}
      failWhen: ${steps.each.output > steps.most.output}
      cache: {key: "${item}"}
      continueOnError: true
    - name: poll
      set: ${iteration}
      failWhen: ${steps.poll.output == steps.most.output}
      repeat: {until: "${false}"}
      continueOnError: true
    output: ["${steps.each.output}", "${steps.each.error.type}", "${steps.poll.error.message}"]
    """
    message = "${steps.poll.output == steps.most.output} held for the output 2"
    for _ in range(2):
        assert await engine.run(definition) == [[1, None], "OutputRejected", message]
    assert engine.log == [1, 3, 3]


async def test_a_signal_that_does_not_come_gives_its_default(engine):
    handle = await engine.start("""
    steps:
    - {name: late, waitForSignal: {name: late, timeout: 50ms, default: {approved: false}}}
    - {name: sent, waitForSignal: {name: sent, timeout: 1h, default: 0}}
    - {name: cut, timeout: 50ms, continueOnError: true, waitForSignal: {name: cut, timeout: 1h, default: 0}}
    output: ["${steps.late.output}", "${steps.sent.output}", "${steps.cut.error.type}"]
    """)
    await handle.signal("sent", 1)
    assert await engine.result(handle) == [{"approved": False}, 1, "Timeout"]


async def test_a_run_with_too_many_open_groups_fails(engine, monkeypatch):
    monkeypatch.setattr(groups, "MAX_OPEN_GROUPS", 5)
    handle = await engine.start(
        "steps: [{name: g, forEach: {items: '${input}'}, steps: [{name: a, sleep: 1h}]}]", [0] * 6
    )
    assert (await engine.failure(handle)).type == "TooManyGroups"


async def test_the_outputs_that_a_run_keeps_are_bounded(engine, monkeypatch):
    monkeypatch.setattr(steps, "MAX_OUTPUT_WEIGHT", 1000)
    definition = """
    steps:
    - name: g
      forEach: {items: "${lists.range(20)}", parallelism: 1}
      steps: [{name: a, set: "${lists.range(100)}"}]
      output: "${input ? steps.a.output : size(steps.a.output)}"
    output: ${size(steps.g.output)}
    """
    assert await engine.run(definition, False) == 20
    assert (await engine.failure(await engine.start(definition, True))).type == "OutputsTooLarge"


async def test_a_stalled_compensation_from_inside_a_group_names_its_step(engine):
    handle = await engine.start("""
    steps:
    - name: g
      steps: [{name: a, set: 1, compensate: {activity: {name: note, input: "${input.missing}"}}}]
    - {name: b, fail: {message: Broken}}
    """)
    summary = await engine.summary(handle, lambda summary: summary.stalled)
    assert summary.stalled.startswith("The compensation of step g/a failed: steps[0].steps[0].compensate")
    await handle.signal("perdure-resolve", "skip")
    await engine.failure(handle)
    assert (await engine.states(handle))["g"] == "Failed"
