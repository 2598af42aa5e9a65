"""Our workflows call a temporalio worker's activity and child workflow, and the reverse."""

import dataclasses
from datetime import timedelta

import pytest
import temporalio.client
import temporalio.exceptions
import temporalio.worker
from temporalio import activity, workflow

import perdure


@dataclasses.dataclass
class Point:
    x: int
    label: str


@activity.defn
async def their_activity(point: Point, blob: bytes) -> Point:
    if point.x < 0:
        raise temporalio.exceptions.ApplicationError("Negative", {"x": point.x}, type="Range", non_retryable=True)
    return Point(point.x + len(blob), f"{point.label} their activity")


@workflow.defn
class TheirChild:
    released = False

    @workflow.signal
    def release(self) -> None:
        self.released = True

    @workflow.run
    async def run(self, point: Point) -> Point:
        await workflow.wait_condition(lambda: self.released)
        return Point(point.x + 1, f"{point.label} their child")


@workflow.defn
class TheirParent:
    @workflow.run
    async def run(self, point: Point) -> Point:
        point = await workflow.execute_activity(
            "our_activity", point, result_type=Point, task_queue="ours", start_to_close_timeout=timedelta(minutes=1)
        )
        return await workflow.execute_child_workflow("our_child", point, result_type=Point, task_queue="ours")


@perdure.activity
def our_activity(point: Point) -> Point:
    if point.x < 0:
        raise perdure.ApplicationError("Negative", {"x": point.x}, type="Range", non_retryable=True)
    return Point(point.x + 1, f"{point.label} our activity")


@perdure.workflow
async def our_child(point: Point) -> Point:
    return Point(point.x + 1, f"{point.label} our child")


@perdure.workflow
async def our_parent(point: Point) -> Point:
    point = await perdure.activity_named("their_activity", returns=Point, task_queue="theirs")(point, b"\xff")
    child = await perdure.workflow_named("TheirChild", returns=Point, task_queue="theirs").start(point)
    await perdure.Signal[None]("release").send(child.id, None)
    return await child.result()


@pytest.fixture
async def clients(server):
    ours, theirs = perdure.Client(server.frontend), await temporalio.client.Client.connect(server.address)
    async with (
        perdure.Worker(ours, task_queue="ours", workflows=[our_parent, our_child], activities=[our_activity]),
        temporalio.worker.Worker(
            theirs,
            task_queue="theirs",
            workflows=[TheirParent, TheirChild],
            activities=[their_activity],
            workflow_runner=temporalio.worker.UnsandboxedWorkflowRunner(),
        ),
    ):
        yield ours, theirs


async def test_our_workflow_calls_theirs(clients):
    _, theirs = clients
    result = await theirs.execute_workflow("our_parent", Point(0, "a"), id="a", task_queue="ours", result_type=Point)
    assert result == Point(2, "a their activity their child")

    with pytest.raises(temporalio.client.WorkflowFailureError) as raised:
        await theirs.execute_workflow("our_parent", Point(-1, "b"), id="b", task_queue="ours")
    error = raised.value.cause.cause
    assert (raised.value.cause.activity_type, error.type, list(error.details)) == (
        "their_activity",
        "Range",
        [{"x": -1}],
    )


async def test_their_workflow_calls_ours(clients):
    ours, _ = clients
    parent = perdure.workflow_named("TheirParent", returns=Point)
    assert await ours.execute(parent, Point(0, "a"), task_queue="theirs") == Point(2, "a our activity our child")

    with pytest.raises(perdure.WorkflowFailed) as raised:
        await ours.execute(parent, Point(-1, "b"), task_queue="theirs")
    error = raised.value.root_cause
    assert (raised.value.cause.activity, error.type, error.details) == ("our_activity", "Range", ({"x": -1},))
