import pytest

import perdure
from perdure_model.presentation.outcome import read_status
from perdure_model.presentation.status import summarize_status
from perdure_model.presentation.timeline import Timeline
from tests.support.processes import eventually


async def test_steps_run_in_order_and_pass_values_on(engine):
    definition = """
    inputSchema: {type: object, properties: {bonus: {default: 10}}}
    steps:
    - {name: first, activity: {name: note, input: "${input.text}"}}
    - {name: sum-up, activity: {name: add, args: ["${input.n}", "${input.bonus}"]}}
    - {name: never, when: "${steps['sum-up'].output > 100}", activity: {name: note, input: never}}
    - {name: last, activity: {name: note, input: "<${steps.first.output}>"}}
    output: {sum: "${steps['sum-up'].output}", never: "${steps.never}", name: "${run.name}"}
    """
    handle = await engine.start(definition, {"n": 1, "text": "${run.id}"})
    skipped = {"state": "Skipped", "output": None, "error": None}
    assert await engine.result(handle) == {"sum": 11, "never": skipped, "name": "example"}
    assert engine.log == ["${run.id}", "<${run.id}>"]
    assert list((await engine.states(handle)).values()) == ["Succeeded", "Succeeded", "Skipped", "Succeeded"]


async def test_a_step_waits_for_all_that_it_depends_on_and_no_more(engine):
    handle = await engine.start("""
    steps:
    - {name: join, dependsOn: [left, right], activity: {name: note, input: "${steps.left.output + steps.right.output}"}}
    - {name: left, dependsOn: [], activity: {name: hold, input: L}}
    - {name: right, dependsOn: [], activity: {name: hold, input: R}}
    - {name: after-right, activity: {name: note, input: after}}
    """)
    await engine.sees("holding L", "holding R")
    engine.gate("R").set()
    await engine.sees("after")
    assert "LR" not in engine.log
    engine.gate("L").set()
    await engine.result(handle)
    assert engine.log[-1] == "LR"


async def test_for_each_keeps_to_its_parallelism_and_to_the_items_order(engine):
    definition = """
    steps: [{name: each, forEach: {items: "${input}"}, when: "${index != 3}", activity: {name: hold, input: "${item}"}}]
    output: ${steps.each.output}
    """
    handle = await engine.start(definition, list(range(15)))
    await eventually(lambda: engine.running == 10)
    for item in reversed(range(15)):
        engine.gate(item).set()
    assert await engine.result(handle) == [0, 1, 2, None, *range(4, 15)]
    assert engine.most_running == 10
    assert (await engine.summary(handle)).steps[0].items == "15/15"
    assert await engine.run(definition, []) == []


async def test_an_activity_has_three_attempts_unless_retry_says_otherwise(engine):
    handle = await engine.start("""
    steps:
    - {name: lucky, retry: {maxAttempts: 5, initialInterval: 1ms}, activity: {name: refuse, args: [a, 4]}}
    - {name: b, continueOnError: true, activity: {name: refuse, input: b, retry: {nonRetryableErrors: [ValueError]}}}
    - {name: doomed, activity: {name: refuse, input: c}}
    """)
    failure = await engine.failure(handle)
    assert (failure.type, failure.message) == ("ValueError", "Step doomed failed: no c")
    assert "refuse" in failure.root_cause.remote_traceback
    assert [engine.log.count(f"refused {name}") for name in "abc"] == [5, 1, 3]
    scheduled = [e.activity_task_scheduled_event_attributes for e in (await handle.history()).events]
    assert {each.start_to_close_timeout.seconds for each in scheduled if each.activity_id} == {300}


async def test_continue_on_error_keeps_the_other_items_and_the_error(engine):
    result = await engine.run("""
    steps:
    - name: each
      continueOnError: true
      forEach: {items: [1, 0, 2], parallelism: 1}
      activity: {name: note, input: "${4 / item}"}
    output: ${steps.each}
    """)
    assert (result["state"], result["output"], result["error"]["type"]) == ("Failed", [4, None, 2], "ExpressionError")
    assert result["error"]["message"].startswith("item 1: steps[0].activity.input: ${4 / item}: division by zero")


@pytest.mark.parametrize(
    ("step", "kind", "message"),
    [
        ("fail: {message: 'No ${input.n}', type: Refused}", "Refused", "No 1"),
        ("waitForSignal: {name: go, timeout: 10ms}", "Timeout", "Timed out waiting for the signal go"),
        ("sleep: 1h, timeout: 10ms", "Timeout", "Timed out waiting"),
        ("activity: {name: note, taskQueue: nobody}, timeout: 50ms", "Timeout", ""),
        ("activity: {name: hold, input: x, timeout: 50ms, retry: {maxAttempts: 1}}", "Timeout", ""),
        ("sleep: '${input.n}'", "InvalidDuration", "'1' is not a duration"),
        ("sleep: 1s, when: '${input.n}'", "ExpressionError", "steps[0].when: gave an int, not true or false"),
        ("sleep: 1s, forEach: {items: '${input}'}", "ExpressionError", "gave a map, not a list"),
        ("signal: {workflowId: nobody, name: go}", "NotFound", "no open workflow"),
        ("activity: {name: '${input.none}'}", "InvalidName", "The name must have"),
        ("activity: {name: note, input: '${lists.range(400000)}'}", "PayloadTooLarge", "2 MiB"),
        ("job: {template: {spec: {containers: [{name: a}]}}}", "NoCluster", "set KUBECONFIG"),
    ],
)
async def test_a_step_fails_with_its_cause(engine, monkeypatch, step, kind, message):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    handle = await engine.start(f"steps: [{{name: only, {step}}}]", {"n": 1, "none": ""})
    failure = await engine.failure(handle)
    assert failure.type == kind
    assert failure.message.startswith("Step only failed: ")
    assert message in failure.message
    assert await engine.states(handle) == {"only": "Failed"}


async def test_sleep_takes_a_duration_or_a_time(engine):
    handle = await engine.start("""
    steps:
    - {name: a, sleep: 20ms}
    - {name: b, sleep: "${run.startTime + duration('200ms')}"}
    - {name: past, sleep: "2001-01-01T00:00:00Z"}
    """)
    await engine.result(handle)
    status = await handle.describe()
    assert (status.close_time - status.start_time).total_seconds() >= 0.199


async def test_a_sleep_is_shown_as_one_whatever_its_name_or_length(engine):
    handle = await engine.start("steps: [{name: brief, sleep: 20ms}, {name: after-the-signal, sleep: 1h}]")
    await engine.summary(handle, lambda summary: summary.steps[1].state == "Running")
    connection, timeline = engine.client.connection, Timeline()
    run = await read_status(connection, "default", handle.id, "")
    await timeline.catch_up(connection, "default", run)
    assert [span.summary for span in timeline.spans(run) if span.kind == "timer"] == ["brief", "after-the-signal"]

    async def sleeps():
        return summarize_status(await read_status(connection, "default", handle.id, ""), 0).reason == "WaitingForTimer"

    await eventually(sleeps)


async def test_one_run_signals_another(engine):
    waiter = await engine.start("""
    steps: [{name: wait, forEach: {items: [a, b], parallelism: 1}, waitForSignal: {name: go}}]
    output: ${steps.wait.output}
    """)
    summary = await engine.summary(waiter)
    assert (summary.steps[0].state, summary.steps[0].message) == ("Running", "Waiting for the signal go")
    sender = """
    steps:
    - {name: with, signal: {workflowId: "${input}", name: go, input: {ok: true}}}
    - {name: without, signal: {workflowId: "${input}", name: go}}
    """
    await engine.run(sender, waiter.id)
    assert await engine.result(waiter) == [{"ok": True}, None]


async def test_children_are_code_or_definitions_and_may_be_retried(engine):
    others = {
        "middle": """
        steps: [{name: inner, workflow: {definitionRef: {name: leaf}, input: {text: "${input}"}}}]
        output: ${steps.inner.output}
        """,
        "leaf": """
        inputSchema: {properties: {mark: {default: "!"}}}
        steps: [{name: flaky, activity: {name: refuse, args: ["${input.text}", 1], retry: {maxAttempts: 1}}}]
        output: ${steps.flaky.output + input.mark}
        """,
    }
    handle = await engine.start(
        """
        steps:
        - {name: code, workflow: {name: shout, input: hi}}
        - name: defined
          retry: {initialInterval: 1ms}
          workflow: {definitionRef: {name: middle}, input: "${steps.code.output}"}
        output: ${steps.defined.output}
        """,
        others=others,
    )
    assert await engine.result(handle) == "HI!"
    assert engine.log == ["refused HI", "refused HI"]
    assert (await engine.client.handle(f"{handle.id}-defined-inner").describe()).workflow_type == "leaf"


async def test_a_child_definition_checks_its_input(engine):
    handle = await engine.start(
        "steps: [{name: a, retry: {maxAttempts: 0}, workflow: {definitionRef: {name: child}, input: 1}}]",
        others={"child": "{inputSchema: {type: string}, steps: [{name: a, sleep: 1ms}]}"},
    )
    assert (await engine.failure(handle)).message == "Step a failed: input: 1 is not of type 'string'"


async def test_a_step_can_name_another_queue(engine):
    @perdure.activity
    async def elsewhere():
        return "there"

    async with perdure.Worker(engine.client, task_queue="other", activities=[elsewhere]):
        definition = "{steps: [{name: a, activity: {name: elsewhere, taskQueue: other}}], output: '${steps.a.output}'}"
        assert await engine.run(definition) == "there"


async def test_a_long_definition_reports_briefly_and_seldom(engine):
    steps = "".join(f"- {{name: {'s' * 59}{n}, continueOnError: true, activity: {{name: note}}}}\n" for n in range(100))
    failing = "".join(f"- {{name: f{n}, continueOnError: true, fail: {{message: {'é' * 500}}}}}\n" for n in range(24))
    handle = await engine.start(f"steps:\n{failing}{steps}")
    await engine.result(handle)
    summary = await engine.summary(handle)
    assert (summary.finished, summary.total) == (124, 124)
    assert [step.state for step in summary.steps] == ["Failed"] * 24 + ["Succeeded"]
    status = await handle.describe()
    reports = sum(e.HasField("workflow_properties_modified_event_attributes") for e in (await handle.history()).events)
    assert reports <= (status.close_time - status.start_time).total_seconds() + 1
