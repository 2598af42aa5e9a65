import asyncio
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from temporalio.api.operatorservice.v1 import RemoveSearchAttributesRequest
from temporalio.api.workflowservice import v1 as api
from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleBackfill,
    ScheduleIntervalSpec,
    SchedulePolicy,
    ScheduleSpec,
    ScheduleState,
    ScheduleUpdate,
    WorkflowExecutionStatus,
)
from temporalio.client import ScheduleOverlapPolicy as Overlap
from temporalio.common import SearchAttributePair, TypedSearchAttributes
from temporalio.service import RPCError, RPCStatusCode

from perdure_controller.schedules.workflow_client import WorkflowClient
from perdure_protocol.proto.schedule_pb2 import ScheduledAction
from tests.integration.operator.frontend.workflows import CUSTOMER, QUEUE, listed, register
from tests.support.processes import eventually

NEW_YEAR = datetime(2020, 1, 1, tzinfo=UTC)
ADA = TypedSearchAttributes([SearchAttributePair(CUSTOMER, "ada")])


def schedule(workflow="Obedient", *args, spec=None, state=None, attributes=TypedSearchAttributes.empty, **policy):
    """With no spec, hourly and paused: it acts only when told to."""
    return Schedule(
        action=ScheduleActionStartWorkflow(
            workflow, args=args, id="w", task_queue=QUEUE, typed_search_attributes=attributes
        ),
        spec=spec or ScheduleSpec(cron_expressions=["@hourly"]),
        state=state or ScheduleState(paused=True),
        policy=SchedulePolicy(**policy),
    )


async def backfill(handle, first_hour, last_hour=None):
    times = [NEW_YEAR + timedelta(hours=hour) for hour in (first_hour, last_hour or first_hour)]
    await handle.backfill(ScheduleBackfill(*times))


def run_of(client, hour):
    return client.get_workflow_handle(f"w-2020-01-01T{hour:02}:00:00Z")


async def info_when(handle, condition):
    async def found():
        info = (await handle.describe()).raw_description.info
        return [info] if condition(info) else None

    return (await eventually(found))[0]


def outcomes(info):
    return [WorkflowExecutionStatus(action.start_workflow_status).name for action in info.recent_actions]


async def test_a_schedule_fires_by_the_clock_until_its_limit(client, worker):
    spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=1))])
    state = ScheduleState(limited_actions=True, remaining_actions=2)
    handle = await client.create_schedule(
        "s", schedule("Growing", 1, spec=spec, state=state, overlap=Overlap.BUFFER_ALL)
    )
    second, first = await listed(client, "TemporalScheduledById = 's' AND ExecutionStatus = 'Completed'", 2)
    assert await client.get_workflow_handle(second.id).result() == "xx"
    (due,) = first.search_attributes["TemporalScheduledStartTime"]
    assert first.id == f"w-{due:%Y-%m-%dT%H:%M:%SZ}"
    assert first.start_time >= due
    info = await info_when(handle, lambda info: outcomes(info) == ["COMPLETED"] * 2)
    assert (info.action_count, info.future_action_times, info.running_workflows) == (2, [], [])


async def test_skip_waits_for_the_whole_chain_of_runs(client, worker):
    handle = await client.create_schedule("s", schedule())
    await backfill(handle, 0)
    await info_when(handle, lambda info: info.action_count == 1)
    await run_of(client, 0).signal("order", "continue")
    await listed(client, "ExecutionStatus = 'ContinuedAsNew'", 1)
    await backfill(handle, 1)
    await info_when(handle, lambda info: info.overlap_skipped == 1)
    await run_of(client, 0).signal("order", "finish")
    await run_of(client, 0).result()
    await backfill(handle, 2)
    info = await info_when(handle, lambda info: info.action_count == 2)
    assert outcomes(info) == ["COMPLETED", "RUNNING"]
    assert [each.workflow_id for each in info.running_workflows] == [run_of(client, 2).id]


@pytest.mark.parametrize(
    ("overlap", "ending"), [(Overlap.CANCEL_OTHER, "CANCELED"), (Overlap.TERMINATE_OTHER, "TERMINATED")]
)
async def test_the_open_run_makes_way(client, worker, overlap, ending):
    handle = await client.create_schedule("s", schedule(overlap=overlap))
    await backfill(handle, 0)
    await info_when(handle, lambda info: info.action_count == 1)
    await backfill(handle, 1)
    await listed(client, "", 2)
    assert (await run_of(client, 0).describe()).status.name == ending


async def test_a_deleted_run_does_not_hold_up_the_next(client):
    handle = await client.create_schedule("s", schedule(overlap=Overlap.BUFFER_ALL))
    await backfill(handle, 0, 1)
    await listed(client, "", 1)
    await client.workflow_service.delete_workflow_execution(
        api.DeleteWorkflowExecutionRequest(
            namespace="default", workflow_execution={"workflow_id": run_of(client, 0).id}
        )
    )
    await listed(client, f"WorkflowId = '{run_of(client, 1).id}'", 1)


async def test_a_reset_is_followed_even_if_the_id_is_reused_before_the_schedule_looks(server, client, worker):
    first = await client.start_workflow("Growing", 1, id="w", task_queue=QUEUE)
    await first.result()
    reset = await client.workflow_service.reset_workflow_execution(
        api.ResetWorkflowExecutionRequest(
            namespace="default",
            workflow_execution={"workflow_id": "w", "run_id": first.result_run_id},
            workflow_task_finish_event_id=4,
            request_id="reset",
        )
    )
    await client.get_workflow_handle("w", run_id=reset.run_id).result()
    await client.start_workflow("Obedient", id="w", task_queue=QUEUE)
    runs = WorkflowClient(SimpleNamespace(history=lambda namespace, id: server.history.handlers), "default")
    latest = await runs.latest(ScheduledAction(workflow_id="w", first_run_id=first.result_run_id))
    assert latest.description.workflow_execution_info.execution.run_id == reset.run_id


async def test_a_failure_pauses_the_schedule(client, worker):
    far_off = ScheduleSpec(cron_expressions=["0 0 1 1 * 2099"])
    given = schedule(spec=far_off, state=ScheduleState(), pause_on_failure=True)
    handle = await client.create_schedule("s", given, trigger_immediately=True)
    (run,) = await listed(client, "", 1)
    await client.get_workflow_handle(run.id).signal("order", "fail")
    await eventually(lambda: ids(client, "TemporalSchedulePaused = true"))
    described = await handle.describe()
    assert "as ordered" in described.schedule.state.note
    assert outcomes(described.raw_description.info) == ["FAILED"]


async def test_a_result_too_large_for_the_schedules_record_still_reaches_the_next_run(client, worker):
    handle = await client.create_schedule("s", schedule("Growing", 600_000, overlap=Overlap.BUFFER_ALL))
    await backfill(handle, 0, 2)
    await info_when(handle, lambda info: info.action_count == 3)
    assert len(await run_of(client, 2).result()) == 1_800_000


async def test_the_largest_schedule_that_is_accepted_can_be_stored_and_run(client):
    given = schedule("Obedient", "x" * 1_040_000, overlap=Overlap.ALLOW_ALL)
    given.action.id = "w" * 900
    handle = await client.create_schedule("s" * 1000, given, memo={"m": "x" * 48_000})
    await backfill(handle, 0, 2)
    await info_when(handle, lambda info: info.action_count == 3)


async def test_update_matching_times_and_delete(client):
    handle = await client.create_schedule("s", schedule(), memo={"m": 1})
    with pytest.raises(ScheduleAlreadyRunningError):
        await client.create_schedule("s", schedule())
    paris = ScheduleSpec(cron_expressions=["30 2 * * *"], time_zone_name="Europe/Paris")
    await handle.update(lambda _: ScheduleUpdate(schedule(spec=paris)))
    matching = await client.workflow_service.list_schedule_matching_times(
        api.ListScheduleMatchingTimesRequest(
            namespace="default", schedule_id="s", start_time=datetime(2026, 3, 28), end_time=datetime(2026, 3, 31)
        )
    )
    assert [each.ToJsonString() for each in matching.start_time] == [
        "2026-03-28T01:30:00Z",
        "2026-03-30T00:30:00Z",
    ]
    described = await handle.describe()
    assert (await described.memo(), len(described.info.next_action_times)) == ({"m": 1}, 10)
    await handle.delete()
    for call in (handle.describe, handle.delete, handle.trigger):
        with pytest.raises(RPCError) as caught:
            await call()
        assert caught.value.status == RPCStatusCode.NOT_FOUND
    assert await ids(client) == []


async def ids(client, query=None):
    return [each.id async for each in await client.list_schedules(query, page_size=70)]


async def test_lists_page_and_filter(client):
    await register(client, CUSTOMER)
    names = [f"s/{n:03}" for n in range(250)]
    await asyncio.gather(
        *(
            client.create_schedule(name, schedule(), search_attributes=ADA if name in names[::3] else None)
            for name in names
        )
    )
    assert await ids(client) == names
    assert await ids(client, "Customer = 'ada'") == names[::3]
    assert await ids(client, "ScheduleId STARTS_WITH 's/24' AND TemporalSchedulePaused = true") == names[240:]
    request = api.CountSchedulesRequest(namespace="default", query="Customer IS NULL")
    assert (await client.workflow_service.count_schedules(request)).count == 166


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (schedule(attributes=ADA), "Customer is not defined"),
        (schedule(spec=ScheduleSpec(cron_expressions=["25 25 * * *"])), "'25' in hour"),
        (schedule("Obedient", "x" * 1_100_000), "action would take"),
        (schedule("x" * 2000), "workflow_type"),
    ],
)
async def test_a_schedule_that_could_not_run_is_refused(client, given, cause):
    with pytest.raises(RPCError, match=cause):
        await client.create_schedule("s", given)
    assert await ids(client) == []


async def test_an_action_that_is_refused_later_says_why(client):
    await register(client, CUSTOMER)
    handle = await client.create_schedule("s", schedule(attributes=ADA))
    await client.operator_service.remove_search_attributes(
        RemoveSearchAttributesRequest(namespace="default", search_attributes=["Customer"])
    )
    await handle.trigger()
    info = await info_when(handle, lambda info: info.buffer_dropped == 1)
    assert "Customer is not defined" in info.invalid_schedule_error
