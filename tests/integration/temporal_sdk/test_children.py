import asyncio

import pytest
from temporalio import workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ChildWorkflowError, WorkflowAlreadyStartedError
from temporalio.workflow import ParentClosePolicy

from perdure_protocol import calls
from perdure_protocol.errors import Unavailable
from perdure_server.serve import serve
from perdure_server.settings import Settings
from tests.integration.temporal_sdk.user import User, cause_of_failure, status, unique, until_event
from tests.integration.temporal_sdk.workflows import QUICK_RETRIES, Inbox
from tests.support.processes import eventually
from tests.support.temporal_messages import continue_as_new, start_child


@workflow.defn
class Tree:
    @workflow.run
    async def run(self, depth: int) -> list[str]:
        if not depth:
            return [workflow.info().root.workflow_id]
        halves = await asyncio.gather(*(workflow.execute_child_workflow(Tree.run, depth - 1) for _ in range(2)))
        return [*halves[0], *halves[1]]


@workflow.defn
class Parent:
    @workflow.run
    async def run(self, child_id: str, then: str = "wait"):
        try:
            child = await workflow.start_child_workflow(Inbox.run, id=child_id)
        except WorkflowAlreadyStartedError:
            return "taken"
        if then == "signal":
            await child.signal(Inbox.put, "stop")
        elif then == "cancel":
            child.cancel()
        try:
            return await child
        except ChildWorkflowError as error:
            return type(error.cause).__name__


async def until_status(handle, wanted):
    async def reached():
        return await status(handle) == wanted

    await eventually(reached, what=wanted)


async def test_children_have_children_and_all_know_their_root(user):
    async with user.worker(Tree):
        handle = await user.start(Tree.run, 3)
        assert await handle.result() == [handle.id] * 8


@pytest.mark.parametrize(("then", "result"), [("signal", ["stop"]), ("cancel", "CancelledError")])
async def test_a_parent_signals_or_cancels_its_child(user, then, result):
    async with user.worker(Parent, Inbox):
        assert await user.run(Parent.run, unique(), then) == result


async def test_a_parent_hears_that_its_child_was_deleted(user):
    child_id = unique()
    async with user.worker(Parent, Inbox):
        parent = await user.start(Parent.run, child_id)
        await until_event(parent, "ChildWorkflowExecutionStarted")
        await user.call("delete_workflow_execution", workflow_execution={"workflow_id": child_id})
        assert await parent.result() == "TerminatedError"


async def test_a_child_id_that_is_taken_is_an_error_in_the_workflows_code(user):
    async with user.worker(Parent, Inbox):
        stranger = await user.start(Inbox.run)
        assert await user.run(Parent.run, stranger.id) == "taken"
        assert await stranger.execute_update(Inbox.add, "untouched") == 1


@workflow.defn
class Stubborn:
    """Fails once, continues as new, and fails for good."""

    @workflow.run
    async def run(self, stage: str):
        if stage == "parent":
            await workflow.execute_child_workflow(Stubborn.run, "child", retry_policy=QUICK_RETRIES)
        if stage == "child" and workflow.info().attempt == 2:
            workflow.continue_as_new("continued")
        raise ApplicationError(stage, non_retryable=stage == "continued")


async def test_a_parent_waits_through_its_childs_retries_and_continues(user):
    async with user.worker(Stubborn):
        failure = await cause_of_failure(user.run(Stubborn.run, "parent"))
    assert (type(failure), failure.cause.message) == (ChildWorkflowError, "continued")


async def test_a_parents_close_reaches_each_child_by_its_policy_even_in_a_later_run(user):
    nursery = User(user.client)
    ids = {policy: unique() for policy in ("ABANDON", "REQUEST_CANCEL", "TERMINATE")}
    parent = await user.started(
        *(
            start_child(id, parent_close_policy=ParentClosePolicy[policy].value, task_queue={"name": nursery.queue})
            for policy, id in ids.items()
        )
    )
    for task in [await nursery.take_task() for _ in ids]:
        await nursery.finish(task, continue_as_new())
    await parent.terminate()

    children = {policy: user.client.get_workflow_handle(id) for policy, id in ids.items()}
    await until_status(children["TERMINATE"], "TERMINATED")
    await until_event(children["REQUEST_CANCEL"], "ExecutionCancelRequested")
    abandoned = (await children["ABANDON"].describe()).raw_description
    assert not abandoned.workflow_extended_info.cancel_requested
    assert await status(children["ABANDON"]) == "RUNNING"


class Partitioned:
    """Routes on which some workflows' shards cannot be reached."""

    def __init__(self, routes, unreachable):
        self._routes = routes
        self._unreachable = unreachable

    def __getattr__(self, name):
        return getattr(self._routes, name)

    def history(self, namespace, workflow_id):
        return _Link(self._routes.history(namespace, workflow_id), workflow_id, self._unreachable)


class _Link:
    def __init__(self, endpoint, workflow_id, unreachable):
        self._endpoint, self._workflow_id, self._unreachable = endpoint, workflow_id, unreachable

    async def call(self, call, request):
        if self._workflow_id in self._unreachable:
            self._unreachable[self._workflow_id].append(call)
            raise Unavailable("The shard cannot be reached.")
        return await self._endpoint.call(call, request)


async def test_a_parent_closes_while_a_child_is_unreachable_and_the_close_reaches_it_later():
    unreachable = {}

    def intercept(role, routes):
        return Partitioned(routes, unreachable) if role == "history" else routes

    async with serve(Settings(listen="127.0.0.1:0"), intercept=intercept) as server:
        user = User(await Client.connect(server.address))
        parent = await user.started(start_child("far"), start_child("near"))
        await until_event(parent, "ChildWorkflowExecutionStarted", 2)
        unreachable["far"] = []
        await parent.terminate()

        far, near = map(user.client.get_workflow_handle, ("far", "near"))
        await until_status(near, "TERMINATED")
        await eventually(lambda: unreachable["far"].count(calls.DELIVER) > 1)
        assert (await status(parent), await status(far)) == ("TERMINATED", "RUNNING")
        unreachable.clear()
        await until_status(far, "TERMINATED")
