import pytest

import perdure
from perdure_protocol.errors import InvalidArgument
from tests.integration import workflows as w
from tests.integration.harness import events_of, finished, start, until, until_events, worker_for

SHIPPED = ["reserve", "charged valid", "post"]


async def test_a_failed_step_runs_again_with_new_input_and_the_source_is_untouched(harness, client):
    source = await finished(client, w.order, "expired", id="source")
    before = await source.history()
    w.performed.clear()

    rerun = await source.rerun("again", at="pay", args=["valid"])

    assert await rerun.result() == SHIPPED
    assert w.performed == ["valid", "post"]
    assert await source.history() == before
    assert (await source.describe()).status == "failed"


@pytest.mark.parametrize(
    ("kind", "again"),
    [
        ("ACTIVITY_TASK_SCHEDULED", ["reserve", "valid", "post"]),
        ("TIMER_STARTED", ["valid", "post"]),
        ("START_CHILD_WORKFLOW_EXECUTION_INITIATED", ["post"]),
    ],
)
async def test_from_an_activity_a_timer_or_a_child(client, kind, again):
    source = await finished(client, w.order, "valid", id="source")
    event, *_ = await events_of(source, kind)
    w.performed.clear()
    assert await (await source.rerun("again", at=event.event_id)).result() == SHIPPED
    assert w.performed == again


async def test_a_step_is_found_by_its_summary_or_else_by_its_type(client):
    source = await finished(client, w.order, "valid", id="source")
    (child,) = await events_of(source, "START_CHILD_WORKFLOW_EXECUTION_INITIATED")
    child_type = child.start_child_workflow_execution_initiated_event_attributes.workflow_type.name
    for name, again in {"pay": ["valid", "post"], "charge": ["valid", "post"], child_type: ["post"]}.items():
        w.performed.clear()
        assert await (await source.rerun(f"from-{name}", at=name)).result() == SHIPPED
        assert w.performed == again


async def test_a_child_takes_new_input_and_is_purged_with_its_own_parent(client):
    source = await finished(client, w.order, "valid", id="source")
    (event,) = await events_of(source, "START_CHILD_WORKFLOW_EXECUTION_INITIATED")
    rerun = await source.rerun("again", at=event.event_id, args=["courier"])
    assert (await rerun.result())[-1] == "courier"
    assert await rerun.purge(recursive=True) == 2
    assert await source.purge(recursive=True) == 2


async def test_results_that_came_after_the_step_began_are_kept_if_they_succeeded(client):
    source = await finished(client, w.side_by_side, "first", "expired", id="source")
    _, second = await events_of(source, "ACTIVITY_TASK_SCHEDULED")
    assert await events_of(source, "ACTIVITY_TASK_COMPLETED")
    w.performed.clear()
    rerun = await source.rerun("again", at=second.event_id, args=["second"])
    assert await rerun.result() == ["charged first", "charged second"]
    assert w.performed == ["second"]


async def test_a_rerun_outlives_its_source_and_a_restart(harness, client):
    source = await finished(client, w.order, "expired", id="source")
    await harness.start(worker=False)
    rerun = await source.rerun("again", at="pay", args=["valid"])
    await source.purge()
    await harness.start()
    assert await rerun.result() == SHIPPED


async def test_what_cannot_be_rerun_is_refused_with_the_cause(client):
    source = await finished(client, w.order, "valid", id="source")
    await start(client, w.collect, 1, id="taken")
    (timer,) = await events_of(source, "TIMER_STARTED")
    for id, options, cause in [
        ("again", {"at": 1}, "does not begin an activity"),
        ("again", {"at": 10_000}, "does not begin an activity"),
        ("again", {"at": "absent"}, r"no step named absent.* \(pay\)"),
        ("again", {"at": timer.event_id, "args": [1]}, "has no input"),
        ("source", {"at": "pay"}, "needs a new workflow id"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            await source.rerun(id, **options)
    with pytest.raises(perdure.AlreadyStarted):
        await source.rerun("taken", at="pay")
    with pytest.raises(perdure.NotFound):
        await client.handle("absent").rerun("again", at="pay")
    with pytest.raises(perdure.NotFound):
        await client.handle("again").describe()


async def test_a_suspended_run_keeps_its_signals_through_a_restart(harness, client):
    handle = await start(client, w.collect, 2)
    await until_events(handle, "WORKFLOW_TASK_COMPLETED")
    await handle.suspend()
    await handle.signal(w.message, "one")
    await handle.signal(w.message, "two")
    await harness.start()
    await finished(client, w.steps, 1)
    assert (await handle.describe()).status == "paused"
    assert w.performed == [0]

    await handle.resume()
    assert await handle.result() == ["one", "two"]


async def test_a_suspended_run_keeps_the_result_of_an_activity_that_was_under_way(harness):
    client = await harness.start(worker=False)

    @perdure.activity(name="note")
    async def suspending(value: int) -> int:
        w.performed.append(value)
        if value == 0:
            await handle.suspend()
        return value

    handle = await start(client, w.steps, 2)
    async with worker_for(client, activities=[suspending]):
        await until(handle, lambda now: now.status == "paused" and not now.activities)
        assert w.performed == [0]
        await handle.resume()
        assert await handle.result() == [0, 1]
    assert w.performed == [0, 1]
