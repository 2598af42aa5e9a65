"""Work across namespaces."""

import datetime

import pytest
from temporalio import activity, workflow
from temporalio.api.command.v1 import Command
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import perdure
from perdure_protocol import calls
from perdure_protocol.names import DEFINITION_HEADER
from tests.integration import workflows as w
from tests.integration.harness import events_of, start, until, until_events, worker_for

BANK = {"namespace": "bank", "task_queue": "accounts"}
ledger = []


@activity.defn
async def debit(amount: int) -> str:
    ledger.append(-amount)
    return "debited"


@activity.defn
async def refund(amount: int) -> None:
    ledger.append(amount)


@workflow.defn
class Approval:
    @workflow.run
    async def run(self, amount: int) -> str:
        await workflow.sleep(datetime.timedelta(milliseconds=10))
        if amount > 100:
            raise ApplicationError("Too much")
        return "approved"


@perdure.workflow
async def purchase(amount: int) -> list[str]:
    debited = await perdure.activity_named("debit", **BANK)(amount)
    try:
        return [debited, await perdure.workflow_named("Approval", **BANK)(amount)]
    except perdure.ChildError:
        await perdure.activity_named("refund", **BANK)(amount)
        return [debited, "refunded"]


@perdure.workflow
async def reach(how: str, namespace: str) -> str:
    """Says what its code saw."""
    try:
        if how == "activity":
            await w.note.options(namespace=namespace)("reached")
        elif how == "http":
            await perdure.activity_named("perdure.http", namespace=namespace, total_timeout=5)({})
        elif how == "start":
            await w.steps.options(namespace=namespace)(0)
        else:
            await w.message.send(how.removeprefix("signal "), "reached", namespace=namespace)
    except perdure.Failure as error:
        cause = error.__cause__ or error
        return f"{cause.type}: {cause}"
    return "allowed"


@perdure.workflow
async def second_thoughts(namespace: str) -> str:
    child = await w.collect.options(namespace=namespace).start(1)
    child.cancel()
    try:
        await child.result()
    except perdure.ChildError as error:
        return type(error.__cause__).__name__
    return "finished"


def allow(*names, namespaces=("default",), **more):
    return {"rules": [{"namespaces": list(namespaces), "names": list(names), **more}]}


@pytest.fixture
async def shop(harness):
    ledger.clear()
    return await harness.start(worker=False)


def shop_worker(shop):
    return worker_for(shop, workflows=[purchase, reach, second_thoughts])


async def bank_worker(harness):
    client = await Client.connect(harness.server.address, namespace="bank")
    served = {"workflows": [Approval], "activities": [debit, refund], "workflow_runner": UnsandboxedWorkflowRunner()}
    return Worker(client, task_queue="accounts", **served)


async def test_a_saga_crosses_to_a_temporal_worker_until_its_policy_is_gone(harness, shop):
    bank = await harness.namespace("bank", worker=False)
    await bank.set_access_policy("shop", allow("debit", "refund", "Approv*", operations=["activity", "start"]))
    async with shop_worker(shop), await bank_worker(harness):
        assert await (await start(shop, purchase, 30)).result() == ["debited", "approved"]
        assert await (await start(shop, purchase, 500)).result() == ["debited", "refunded"]
        assert ledger == [-30, -500, 500]

        await bank.set_access_policy("shop", None)
        with pytest.raises(perdure.WorkflowFailed) as failure:
            await (await start(shop, purchase, 30)).result()
    assert failure.value.__cause__.__cause__.type == "PermissionDenied"
    assert ledger == [-30, -500, 500]


async def test_a_result_is_kept_while_the_callers_workers_are_down(harness, shop):
    await (await harness.namespace("bank", worker=False)).set_access_policy("shop", allow("*"))
    handle = await start(shop, purchase, 30)
    for asked, answered in (
        ("ACTIVITY_TASK_SCHEDULED", "ACTIVITY_TASK_COMPLETED"),
        ("CHILD_WORKFLOW_EXECUTION_STARTED", "CHILD_WORKFLOW_EXECUTION_COMPLETED"),
    ):
        async with shop_worker(shop):
            await until_events(handle, asked)
            await until(handle, lambda now: "operations" not in now.awaited_queues)
        async with await bank_worker(harness):
            await until_events(handle, answered)
    await harness.start(worker=False)
    async with shop_worker(shop):
        assert await handle.result() == ["debited", "approved"]
    assert ledger == [-30]


@pytest.mark.parametrize(("how", "name"), [("activity", "note"), ("start", "steps"), ("signal target", "collect")])
async def test_only_the_named_caller_name_and_operation_pass_and_a_denial_reveals_no_rule(harness, shop, how, name):
    other, operation = await harness.namespace("other"), how.split()[0]
    target = await start(other, w.collect, 1, id="target")

    async def outcome(policy, namespace="other", how=how):
        await other.set_access_policy("door", policy)
        handle = await start(shop, reach, how, namespace, id="caller")
        return (await handle.result()).replace(handle.run_id, "").replace(namespace + " ", "")

    async with shop_worker(shop):
        denial = await outcome(None)
        assert denial.startswith("PermissionDenied: ")
        assert await outcome(allow(name, namespaces=["stranger"])) == denial
        assert await outcome(allow("another-name")) == denial
        assert await outcome(allow(name, operations=["cancel"])) == denial
        assert await outcome(allow(name), "nowhere") == denial
        if operation == "signal":
            assert await outcome(allow("another-name"), how="signal absent") == denial.replace("target", "absent")
        assert not w.performed
        assert await outcome(allow(name, operations=[operation])) == "allowed"
    if operation == "signal":
        assert await target.result() == ["reached"]


async def test_a_parent_may_cancel_its_own_child_anywhere(harness, shop):
    await (await harness.namespace("other")).set_access_policy("door", allow("collect", operations=["start"]))
    async with shop_worker(shop):
        assert await (await start(shop, second_thoughts, "other")).result() == "Cancelled"


def child(**fields):
    fields |= {"namespace": "other", "workflow_type": {"name": "steps"}, "task_queue": {"name": w.QUEUE}}
    return Command(
        command_type="COMMAND_TYPE_START_CHILD_WORKFLOW_EXECUTION",
        start_child_workflow_execution_command_attributes=fields,
    )


@pytest.mark.parametrize(
    "command",
    [
        child(workflow_id="new", header={"fields": {DEFINITION_HEADER: {"data": b"{}"}}}),
        child(workflow_id="theirs", workflow_id_reuse_policy="WORKFLOW_ID_REUSE_POLICY_TERMINATE_IF_RUNNING"),
    ],
    ids=["steps of its own", "in place of an open run"],
)
async def test_leave_to_start_a_child_is_leave_for_nothing_more(harness, shop, command):
    other = await harness.namespace("other", worker=False)
    await other.set_access_policy("door", allow("*"))
    theirs, parent = await start(other, w.collect, 1, id="theirs"), await start(shop, "by-hand")
    poll = calls.POLL_WORKFLOW_TASK.request(namespace="default", task_queue={"name": w.QUEUE})
    token = (await harness.call(calls.POLL_WORKFLOW_TASK, poll)).task_token
    answer = calls.COMPLETE_WORKFLOW_TASK.request(namespace="default", task_token=token, commands=[command])
    await harness.call(calls.COMPLETE_WORKFLOW_TASK, answer)

    await until(parent, lambda now: now.history_length > 5)
    assert await events_of(parent, "START_CHILD_WORKFLOW_EXECUTION_FAILED")
    assert (await theirs.describe()).run_id == theirs.run_id


async def test_no_rule_opens_the_built_in_activities(harness, shop):
    await (await harness.namespace("other")).set_access_policy("door", allow("*"))
    async with shop_worker(shop):
        assert (await (await start(shop, reach, "http", "other")).result()).startswith("PermissionDenied: ")
