"""A reset run inherits children, which a recursive purge of the run that it replaced must leave alone."""

import pytest

import perdure
from perdure_protocol import calls
from tests.integration import workflows as w
from tests.integration.harness import events_of, finished, start, until_events


async def reset(client, run, task):
    """To the end of that workflow task. Returns the old run and the new."""
    old = client.handle(run.id, run_id=run.run_id)
    request = calls.RESET.request(
        namespace="default",
        workflow_execution={"workflow_id": run.id, "run_id": run.run_id},
        workflow_task_finish_event_id=(await events_of(old, "WORKFLOW_TASK_COMPLETED"))[task].event_id,
    )
    return old, client.handle(run.id, run_id=(await client.connection.call(calls.RESET, request)).run_id)


@pytest.fixture
async def parent(client):
    handle = await start(client, w.supervise, id="parent")
    await until_events(handle, "WORKFLOW_TASK_COMPLETED", 2)
    return handle


@pytest.mark.parametrize("force", [True, False])
async def test_the_live_run_keeps_its_child(harness, client, parent, force):
    old, new = await reset(client, parent, 1)

    assert await old.purge(recursive=True, force=force) == 1

    await client.handle("parent.child").signal(w.message, "still here")
    assert await new.result() == "none"
    assert await new.purge(recursive=True) == 2
    assert not await harness.keys("parent")


async def test_so_it_does_when_a_run_between_two_resets_is_purged(client, parent):
    _, second = await reset(client, parent, 1)
    _, third = await reset(client, parent, 1)

    assert await second.purge(recursive=True, force=True) == 1

    await client.handle("parent.child").signal(w.message, "still here")
    assert await third.result() == "none"


async def test_a_closed_run_keeps_its_child_after_the_id_is_used_again(client, parent):
    old, new = await reset(client, parent, 1)
    await client.handle("parent.child").signal(w.message, "done")
    await new.result()
    await finished(client, w.steps, 1, id="parent")

    assert await old.purge(recursive=True) == 1
    assert await client.handle("parent.child").result() == ["done"]


async def test_a_child_from_after_the_reset_point_goes_with_the_old_run(client):
    old, new = await reset(client, await finished(client, w.order, "card", id="parent"), 0)
    assert await new.result() == ["reserve", "charged card", "post"]
    (started,) = await events_of(old, "CHILD_WORKFLOW_EXECUTION_STARTED")
    child = started.child_workflow_execution_started_event_attributes.workflow_execution

    assert await old.purge(recursive=True) == 2

    with pytest.raises(perdure.NotFound):
        await client.handle(child.workflow_id, run_id=child.run_id).describe()
    assert await new.purge(recursive=True, dry_run=True) == 2


async def test_a_purge_of_the_whole_id_takes_the_child_and_counts_it_once(harness, client, parent):
    await reset(client, parent, 1)

    assert await client.handle("parent").purge(recursive=True, force=True) == 3
    assert not await harness.keys("parent")
