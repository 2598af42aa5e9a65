import asyncio
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, RetryState, TimeoutType

from tests.integration.temporal_sdk.user import LONG, cause_of_failure, history, refused, status, until_event
from tests.integration.temporal_sdk.workflows import QUICK_RETRIES, Echo, echo
from tests.support.processes import eventually
from tests.support.temporal_messages import continue_as_new, schedule_activity, value_of

HOUR = 3600


@workflow.defn
class RunsWork:
    """Runs the activity named `work`, with timeouts in seconds."""

    @workflow.run
    async def run(self, attempts: int = 1, timeouts: dict[str, int] | None = None):
        limits = {"start_to_close": 10 * HOUR} | (timeouts or {})
        return await workflow.execute_activity(
            "work",
            activity_id="a",
            retry_policy=RetryPolicy(initial_interval=QUICK_RETRIES.initial_interval, maximum_attempts=attempts),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            **{f"{name}_timeout": timedelta(seconds=seconds) for name, seconds in limits.items()},
        )


@pytest.mark.parametrize("cached", [1000, 0], ids=["sticky", "replayed"])
@pytest.mark.parametrize("queued", [False, True], ids=["eager", "queued"])
async def test_a_workflow_runs_an_activity(user, cached, queued):
    async with user.worker(
        Echo, activities=[echo], max_cached_workflows=cached, disable_eager_activity_execution=queued
    ):
        assert await user.run(Echo.run, "Ada") == "Ada"


async def test_a_retry_resumes_from_the_last_heartbeat(user):
    @activity.defn
    async def work():
        info = activity.info()
        if info.attempt < 3:
            activity.heartbeat(*info.heartbeat_details, f"attempt {info.attempt}")
            raise ApplicationError("Not yet")
        return info.heartbeat_details

    async with user.worker(RunsWork, activities=[work]):
        assert await user.run(RunsWork.run, 3) == ["attempt 1", "attempt 2"]


async def test_the_last_failure_reaches_the_caller_whole(user):
    @activity.defn
    async def work():
        raise ApplicationError("No stock", activity.info().attempt, type="OutOfStock")

    async with user.worker(RunsWork, activities=[work]):
        failure = await cause_of_failure(user.run(RunsWork.run, 2))
    assert isinstance(failure, ActivityError)
    assert failure.retry_state == RetryState.MAXIMUM_ATTEMPTS_REACHED
    assert (failure.cause.message, failure.cause.type, failure.cause.details) == ("No stock", "OutOfStock", (2,))


@pytest.mark.parametrize("timeout", ["schedule_to_start", "start_to_close", "schedule_to_close", "heartbeat"])
async def test_each_timeout_is_named_to_the_workflow(user, clock, timeout):
    async with user.worker(RunsWork):
        handle = await user.start(RunsWork.run, 0 if timeout == "schedule_to_close" else 1, {timeout: HOUR})
        await until_event(handle, "ActivityTaskScheduled")
        if timeout != "schedule_to_start":
            await user.take_activity()
        clock.skip(HOUR)
        failure = await cause_of_failure(handle.result())
    assert failure.cause.type == TimeoutType[timeout.upper()]


async def test_a_running_activity_hears_of_a_cancel_through_its_heartbeat(user):
    running = asyncio.Event()

    @activity.defn
    async def work():
        running.set()
        try:
            while True:
                activity.heartbeat()
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            return "cleaned up"

    often = timedelta(milliseconds=20)
    async with user.worker(RunsWork, activities=[work], default_heartbeat_throttle_interval=often):
        handle = await user.start(RunsWork.run)
        await running.wait()
        await handle.cancel()
        assert await handle.result() == "cleaned up"


@pytest.fixture(params=["token", "id"])
async def handed_off(user, request):
    """A workflow, and a handle on its activity that some other process might hold."""
    async with user.worker(RunsWork):
        handle = await user.start(RunsWork.run)
        task = await user.take_activity()
        by_id = {"workflow_id": handle.id, "run_id": None, "activity_id": "a"}
        naming = {"task_token": task.task_token} if request.param == "token" else by_id
        yield handle, user.client.get_async_activity_handle(**naming)


async def test_another_process_heartbeats_and_completes_an_activity(handed_off):
    handle, work = handed_off
    await work.heartbeat("halfway")
    (pending,) = (await handle.describe()).raw_description.pending_activities
    assert value_of(pending.heartbeat_details) == "halfway"
    await work.complete("done")
    assert await handle.result() == "done"
    with refused("NOT_FOUND"):
        await work.complete("again")


async def test_another_process_fails_an_activity(handed_off):
    handle, work = handed_off
    await work.fail(ApplicationError("Declined"))
    assert (await cause_of_failure(handle.result())).cause.message == "Declined"


async def test_another_process_confirms_a_cancel(handed_off):
    handle, work = handed_off
    await handle.cancel()
    await until_event(handle, "ActivityTaskCancelRequested")
    await work.report_cancellation()
    assert isinstance(await cause_of_failure(handle.result()), CancelledError)
    assert await status(handle) == "CANCELED"


async def test_an_activity_that_no_worker_has_taken_can_be_completed_by_id(user):
    async with user.worker(RunsWork):
        handle = await user.start(RunsWork.run)
        await until_event(handle, "ActivityTaskScheduled")
        await user.client.get_async_activity_handle(workflow_id=handle.id, run_id=None, activity_id="a").complete(7)
        assert await handle.result() == 7


async def test_a_result_past_the_size_limit_fails_the_activity_for_good(user):
    async with user.worker(RunsWork):
        handle = await user.start(RunsWork.run, 0)
        await user.complete_activity(await user.take_activity(), result={"payloads": [{"data": bytes(3 << 20)}]})
        assert "size" in (await cause_of_failure(handle.result())).cause.message


@workflow.defn
class RunsLocally:
    @workflow.run
    async def run(self):
        first = await workflow.execute_local_activity("work", start_to_close_timeout=LONG, retry_policy=QUICK_RETRIES)
        await workflow.sleep(0.001)
        return first


async def test_a_local_activitys_result_is_replayed_from_its_marker(user):
    attempts = []

    @activity.defn
    async def work():
        attempts.append(activity.info().attempt)
        if len(attempts) == 1:
            raise ApplicationError("Not yet")
        return "local"

    async with user.worker(RunsLocally, activities=[work], max_cached_workflows=0):
        assert await user.run(RunsLocally.run) == "local"
    assert attempts == [1, 2]


async def test_a_local_activity_outlasts_its_workflow_task(user):
    release = asyncio.Event()

    @activity.defn
    async def work():
        await release.wait()
        return "slow"

    async with user.worker(RunsLocally, activities=[work]):
        handle = await user.start(RunsLocally.run, task_timeout=timedelta(seconds=1))
        await until_event(handle, "TaskCompleted")
        release.set()
        assert await handle.result() == "slow"


async def test_a_result_from_before_a_continue_as_new_leaves_the_new_run_untouched(user):
    handle = await user.started(schedule_activity("a"))
    late = await user.take_activity()
    await handle.signal("go")
    await user.finish(await user.take_task(), continue_as_new())
    await user.finish(await user.take_task(), schedule_activity("a"))
    current = await user.take_activity()
    before = await history(handle)

    for _ in range(2):
        with refused("NOT_FOUND"):
            await user.complete_activity(late)
    assert await history(handle) == before
    await user.complete_activity(current)


@workflow.defn
class Hundred:
    @workflow.run
    async def run(self):
        options = {"start_to_close_timeout": timedelta(hours=1), "task_queue": f"{workflow.info().task_queue}-work"}
        return await asyncio.gather(*(workflow.execute_activity(echo, str(n), **options) for n in range(100)))


async def test_workers_that_restart_gracefully_lose_no_activity(user):
    done, restarts = [], 0

    @activity.defn(name="echo")
    async def work(text: str):
        await asyncio.sleep(0.01)
        done.append(text)
        return text

    options = {"task_queue": f"{user.queue}-work", "max_concurrent_activities": 4, "graceful_shutdown_timeout": LONG}
    async with user.worker(Hundred):
        handle = await user.start(Hundred.run)
        while len(done) < 100:
            enough = min(len(done) + 5, 100)
            async with user.worker(activities=[work], **options):
                await eventually(lambda enough=enough: len(done) >= enough, what="a task that may have been lost")
            restarts += 1
        assert await handle.result() == sorted(done, key=int)
    assert restarts > 1
