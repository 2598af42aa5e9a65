"""A run that is deleted, or that outlives its namespace's retention, leaves nothing behind."""

from perdure_cluster.store.interface import prefix_range
from tests.integration.temporal_sdk.user import execution, refused, status
from tests.support.processes import eventually
from tests.support.temporal_messages import (
    complete_workflow,
    continue_as_new,
    marker,
    payloads,
    schedule_activity,
    start_timer,
)

DAY = 86_400


async def keys_of(server, handle):
    # A run's row follows its keys in the background, and a finished run may be only in the commit log.
    await server.history.update_lists()
    (page,) = await server.store.read([prefix_range(b"/")])
    rows = await server.history.finished.database.read(
        "SELECT RunId FROM runs WHERE WorkflowId = ?", handle.id.encode()
    )
    return [*(item.key for item in page.items if handle.id.encode() in item.key), *rows]


async def until_no_keys(server, handle):
    async def gone():
        return not await keys_of(server, handle)

    await eventually(gone, what="the run's keys to go")


async def test_a_result_for_a_deleted_run_is_refused_and_leaves_no_keys(user, server):
    large = marker(details={"large": payloads("x" * 1_500_000)})
    handle = await user.started(schedule_activity(), start_timer(), large)
    late = await user.take_activity()
    assert await keys_of(server, handle)

    await user.call("delete_workflow_execution", workflow_execution=execution(handle))
    with refused("NOT_FOUND"):
        await user.complete_activity(late)
    with refused("NOT_FOUND"):
        await handle.describe()
    assert await keys_of(server, handle) == []

    await user.started(schedule_activity(), id=handle.id)
    current = await user.take_activity()
    with refused("NOT_FOUND"):
        await user.complete_activity(late)
    await user.complete_activity(current)


async def test_deleting_an_earlier_run_spares_the_current_one(user):
    handle = await user.started(continue_as_new())
    await user.call(
        "delete_workflow_execution", workflow_execution=execution(handle) | {"run_id": handle.result_run_id}
    )
    with refused("NOT_FOUND"):
        await user.client.get_workflow_handle(handle.id, run_id=handle.result_run_id).fetch_history()
    assert await status(handle) == "RUNNING"


async def test_each_closed_run_goes_when_its_retention_ends_and_an_open_one_stays(user, server, clock):
    older, still_open = await user.started(complete_workflow()), await user.started()
    clock.skip(6 * DAY)
    newer = await user.started(complete_workflow("kept"))
    assert await status(older) == "COMPLETED"

    clock.skip(2 * DAY)
    await until_no_keys(server, older)
    assert await newer.result() == "kept"

    clock.skip(6 * DAY)
    await until_no_keys(server, newer)
    assert await status(still_open) == "RUNNING"
