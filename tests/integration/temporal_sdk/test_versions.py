"""Worker deployment versions: which build a run's tasks go to."""

import pytest
from temporalio import workflow
from temporalio.api.enums.v1 import VersionDrainageStatus
from temporalio.common import PinnedVersioningOverride, VersioningBehavior, WorkerDeploymentVersion
from temporalio.service import RPCError
from temporalio.worker import WorkerDeploymentConfig

from tests.integration.temporal_sdk.user import execution, refused
from tests.support.processes import eventually


@workflow.defn(name="Reporter")
class Old:
    @workflow.run
    async def run(self):
        await workflow.wait_condition(lambda: False)

    @workflow.update
    def which(self) -> str:
        return type(self).__name__.lower()


@workflow.defn(name="Reporter")
class New(Old):
    @workflow.run
    async def run(self):
        await super().run()


@pytest.fixture
def behavior():
    return VersioningBehavior.PINNED


@pytest.fixture
async def deployment(user, behavior):
    """Workers of builds `old` and `new`, with `old` current. The deployment has the queue's name."""

    def worker(build, code):
        config = WorkerDeploymentConfig(WorkerDeploymentVersion(user.queue, build), True, behavior)
        return user.worker(code, deployment_config=config)

    async def both_have_polled():
        try:
            return len(await versions(user)) == 2
        except RPCError:
            return False

    async with worker("old", Old), worker("new", New):
        await eventually(both_have_polled)
        await make_current(user, "old")
        yield


async def versions(user):
    described = await user.call("describe_worker_deployment", deployment_name=user.queue)
    return {each.deployment_version.build_id: each for each in described.worker_deployment_info.version_summaries}


def make_current(user, build, **fields):
    return user.call("set_worker_deployment_current_version", deployment_name=user.queue, build_id=build, **fields)


async def start_and_ask(user, **options):
    handle = await user.start("Reporter", **options)
    return handle, await handle.execute_update("which")


@pytest.mark.parametrize(
    ("behavior", "afterwards"), [(VersioningBehavior.PINNED, "old"), (VersioningBehavior.AUTO_UPGRADE, "new")]
)
async def test_a_new_current_version_takes_new_runs_and_those_that_are_not_pinned(user, deployment, afterwards):
    earlier, build = await start_and_ask(user)
    assert build == "old"
    await make_current(user, "new")
    assert (await start_and_ask(user))[1] == "new"
    assert await earlier.execute_update("which") == afterwards


async def test_an_override_pins_a_run_at_its_start_or_moves_it_later(user, deployment):
    override = PinnedVersioningOverride(WorkerDeploymentVersion(user.queue, "new"))
    assert (await start_and_ask(user, versioning_override=override))[1] == "new"

    handle, _ = await start_and_ask(user)
    version = {"deployment_name": user.queue, "build_id": "new"}
    pinned = {"version": version, "behavior": "PINNED_OVERRIDE_BEHAVIOR_PINNED"}
    await user.call(
        "update_workflow_execution_options",
        workflow_execution=execution(handle),
        workflow_execution_options={"versioning_override": {"pinned": pinned}},
        update_mask={"paths": ["versioning_override"]},
    )
    assert await handle.execute_update("which") == "new"


async def test_a_ramp_takes_a_share_of_new_runs(user, deployment):
    await user.call("set_worker_deployment_ramping_version", deployment_name=user.queue, build_id="new", percentage=50)
    builds = [(await start_and_ask(user, id=f"order-{number}"))[1] for number in range(20)]
    assert 5 <= builds.count("new") <= 15


async def test_a_version_drains_when_its_last_pinned_run_ends_and_can_then_be_deleted(user, deployment, clock):
    def delete():
        version = {"deployment_name": user.queue, "build_id": "old"}
        return user.call("delete_worker_deployment_version", deployment_version=version)

    async def listed():
        return (await user.client.count_workflows("TemporalWorkflowVersioningBehavior = 'Pinned'")).count

    async def drained():
        return (await versions(user))[
            "old"
        ].drainage_info.status == VersionDrainageStatus.VERSION_DRAINAGE_STATUS_DRAINED

    handle, _ = await start_and_ask(user)
    await eventually(listed)
    await make_current(user, "new")
    clock.skip(3600)
    with refused("FAILED_PRECONDITION", "draining"):
        await delete()
    await handle.terminate()
    await eventually(drained)
    await delete()


async def test_routing_refuses_an_unknown_build_and_a_stale_conflict_token(user, deployment):
    with refused("NOT_FOUND"):
        await make_current(user, "typo")
    stale = (await user.call("describe_worker_deployment", deployment_name=user.queue)).conflict_token
    await make_current(user, "new", conflict_token=stale)
    with refused("FAILED_PRECONDITION"):
        await make_current(user, "old", conflict_token=stale)


async def test_a_deployment_and_a_version_can_be_created_before_any_worker_polls(user):
    version = {"deployment_name": "shop", "build_id": "v1"}
    with refused("NOT_FOUND"):
        await user.call("create_worker_deployment_version", deployment_version=version)
    for name, fields in (
        ("create_worker_deployment", {"deployment_name": "shop"}),
        ("create_worker_deployment_version", {"deployment_version": version}),
    ):
        assert await user.call(name, request_id="a", **fields) == await user.call(name, request_id="a", **fields)
        with refused("ALREADY_EXISTS"):
            await user.call(name, request_id="b", **fields)
    with refused("INVALID_ARGUMENT", "cannot contain"):
        await user.call("create_worker_deployment", deployment_name="a.b")
    await user.call("set_worker_deployment_current_version", **version)
    described = await user.call("describe_worker_deployment", deployment_name="shop")
    assert described.worker_deployment_info.routing_config.current_deployment_version.build_id == "v1"
