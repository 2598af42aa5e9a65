"""Each wait ends as it does on Temporal: with an empty answer, with the caller's deadline, or with a refusal."""

import asyncio
from datetime import timedelta

import grpc
import nexusrpc.handler
import pytest
from temporalio import workflow
from temporalio.api.workflowservice import v1 as api
from temporalio.client import WithStartWorkflowOperation, WorkflowUpdateRPCTimeoutOrCancelledError, WorkflowUpdateStage
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError

from perdure_controller.api import reads, updates
from tests.integration.temporal_sdk.user import before_deadline, execution, unique
from tests.support.processes import eventually

SHORT = timedelta(seconds=0.5)
# Less than the minute after which a poll ends by itself.
MAX_WAIT_SECONDS = 40
COMPLETED = {"lifecycle_stage": "UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_COMPLETED"}


@workflow.defn
class Gated:
    def __init__(self):
        self.gate = asyncio.Event()

    @workflow.run
    async def run(self) -> None:
        await asyncio.Event().wait()

    @workflow.update
    async def wait(self) -> str:
        await self.gate.wait()
        return "passed"

    @workflow.signal
    def open(self) -> None:
        self.gate.set()


@nexusrpc.handler.service_handler
class Echo:
    @nexusrpc.handler.sync_operation
    async def echo(self, context: nexusrpc.handler.StartOperationContext, text: str) -> str:
        return text


async def times_out(wait):
    with pytest.raises(WorkflowUpdateRPCTimeoutOrCancelledError):
        async with asyncio.timeout(MAX_WAIT_SECONDS) as limit:
            await wait
    # The SDK raises the same error when it is cancelled.
    assert not limit.expired()


async def status_of_query(handle, timeout):
    with pytest.raises(RPCError) as failure:
        await handle.query("peek", rpc_timeout=timeout)
    return failure.value.status.name


async def test_the_callers_deadline_ends_a_wait_for_an_update_and_the_update_goes_on(user):
    async with user.worker(Gated):
        handle = await user.start(Gated.run)
        update = await handle.start_update(Gated.wait, wait_for_stage=WorkflowUpdateStage.ACCEPTED)
        await times_out(update.result(rpc_timeout=SHORT))
        await times_out(handle.execute_update(Gated.wait, rpc_timeout=SHORT))
        await handle.signal(Gated.open)
        assert await update.result() == "passed"


async def test_the_callers_deadline_ends_a_wait_for_an_update_that_no_worker_takes(user):
    handle = await user.start()
    await times_out(handle.start_update("wait", wait_for_stage=WorkflowUpdateStage.ACCEPTED, rpc_timeout=SHORT))
    start = WithStartWorkflowOperation(
        Gated.run, id=unique(), task_queue=user.queue, id_conflict_policy=WorkflowIDConflictPolicy.FAIL
    )
    await times_out(
        user.client.execute_update_with_start_workflow("wait", start_workflow_operation=start, rpc_timeout=SHORT)
    )
    with pytest.raises(RPCError):
        await start.workflow_handle()


async def test_the_servers_own_limit_ends_a_wait_for_an_update_with_the_stage_reached(user, monkeypatch):
    monkeypatch.setattr(updates, "_WAIT_SECONDS", 0.05)
    target = execution(await user.start())
    asked = {"meta": {"update_id": "slow"}, "input": {"name": "wait"}}
    sent = await user.call("update_workflow_execution", workflow_execution=target, request=asked, wait_policy=COMPLETED)
    polled = await user.call("poll_workflow_execution_update", update_ref=sent.update_ref, wait_policy=COMPLETED)
    for answer in (sent, polled):
        assert (answer.stage, answer.HasField("outcome")) == (WorkflowUpdateStage.ADMITTED, False)


async def test_a_wait_for_new_events_ends_empty_with_a_token(user, monkeypatch):
    target = execution(await user.start())

    def follow(**fields):
        return user.call("get_workflow_execution_history", execution=target, wait_new_event=True, **fields)

    token = (await follow()).next_page_token
    by_deadline = await before_deadline(lambda timeout: follow(next_page_token=token, timeout=timeout))
    monkeypatch.setattr(reads, "_HISTORY_WAIT_SECONDS", 0.05)
    for answer in (by_deadline, await follow(next_page_token=token)):
        assert answer.next_page_token and not answer.history.events


async def test_a_poll_for_any_kind_of_task_is_answered_empty_before_its_deadline(user):
    def poll(kind):
        name = f"poll_{kind}_task_queue"
        return before_deadline(lambda timeout: user.call(name, task_queue={"name": user.queue}, timeout=timeout))

    answers = await asyncio.gather(*map(poll, ("workflow", "activity", "nexus")))
    assert [answer.task_token for answer in answers] == [b""] * 3


async def test_a_query_lasts_until_its_deadline_unless_its_queue_has_had_no_poller_lately(user, clock):
    idle, unstarted = await user.started(), await user.start(task_queue=unique())
    timed_out = ("CANCELLED", "DEADLINE_EXCEEDED")
    assert await status_of_query(idle, SHORT) in timed_out
    assert await status_of_query(unstarted, SHORT) in timed_out
    clock.skip(100)

    async def refused_in_time():
        return await status_of_query(idle, 2 * SHORT) == "FAILED_PRECONDITION"

    await eventually(refused_in_time)


async def test_a_query_lasts_until_its_deadline_just_after_its_worker_has_shut_down(user):
    async with user.worker(Gated):
        handle = await user.start(Gated.run, start_signal="open")
        assert await handle.execute_update(Gated.wait) == "passed"
    assert await status_of_query(handle, 2 * SHORT) in ("CANCELLED", "DEADLINE_EXCEEDED")


async def test_a_worker_with_a_nexus_service_works_and_stops_without_waiting_out_a_poll(user):
    worker = user.worker(Gated, nexus_service_handlers=[Echo()])
    running = asyncio.create_task(worker.run())
    handle = await user.start(Gated.run, start_signal="open")
    assert await handle.execute_update(Gated.wait) == "passed"
    _, unfinished = await asyncio.wait([running, asyncio.create_task(worker.shutdown())], timeout=MAX_WAIT_SECONDS)
    assert not unfinished
    await running


@pytest.mark.parametrize(
    ("name", "version", "waits"),
    [
        ("temporal-python", "1.24.0", False),
        ("temporal-python", "1.27.0", True),
        ("temporal-python", "1.100.0rc1", True),
        ("temporal-python", "unknown", False),
        ("temporal-typescript", "1.16.0", False),
        ("temporal-typescript", "2.0.0", True),
        ("another", "9.9.9", False),
    ],
)
async def test_only_a_worker_that_will_end_its_polls_is_told_to_wait_for_them(server, name, version, waits):
    async with grpc.aio.insecure_channel(server.address) as channel:
        described = await api.WorkflowServiceStub(channel).DescribeNamespace(
            api.DescribeNamespaceRequest(namespace="default"),
            metadata=(("client-name", name), ("client-version", version)),
        )
    assert described.namespace_info.capabilities.worker_poll_complete_on_shutdown == waits
