"""How tasks reach workers: sticky queues, the eager paths, priority, and tasks that are offered too often."""

import asyncio

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.common import Priority

from perdure_protocol import calls
from perdure_protocol.proto.roles_pb2 import ListBacklogRequest, Partition, StartTaskRequest
from tests.integration.temporal_sdk.user import before_deadline, execution, history, refused, unique
from tests.integration.temporal_sdk.workflows import Echo, Inbox, echo
from tests.support.processes import eventually
from tests.support.temporal_messages import error, names, schedule_activity

ACTIVITY = TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY


async def backlog(user, kind=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW):
    queue = {"name": user.queue}
    described = await user.call("describe_task_queue", task_queue=queue, task_queue_type=kind, report_stats=True)
    return described.stats.approximate_backlog_count


async def stick(user):
    """A run that is stuck to a worker, and that worker's queue."""
    handle = await user.start()
    sticky = {"name": unique(), "kind": "TASK_QUEUE_KIND_STICKY", "normal_name": user.queue}
    stickiness = {"worker_task_queue": sticky, "schedule_to_start_timeout": 3600}
    await user.finish(await user.take_task(), sticky_attributes=stickiness)
    return handle, sticky


async def polling(user, queue):
    poll = asyncio.ensure_future(user.take_task(task_queue=queue, identity="mine"))

    async def seen():
        return (await user.call("describe_task_queue", task_queue=queue)).pollers

    await eventually(seen)
    return poll


async def test_a_sticky_worker_gets_only_new_events_and_may_ask_for_the_rest(user):
    handle, sticky = await stick(user)
    poll = await polling(user, sticky)
    await handle.signal("poke")
    task = await poll
    assert names(task.history.events) == "TaskCompleted ExecutionSignaled TaskScheduled TaskStarted"
    assert (await handle.fetch_history()).events[3:] == list(task.history.events)


async def test_a_task_does_not_wait_for_a_sticky_worker_that_is_gone(user):
    handle, _ = await stick(user)
    await handle.signal("poke")
    assert names((await user.take_task()).history.events) == (
        "ExecutionStarted TaskScheduled TaskStarted TaskCompleted ExecutionSignaled TaskScheduled TaskStarted"
    )


async def test_a_worker_that_shuts_down_has_its_sticky_poll_answered_and_its_runs_freed(user):
    handle, sticky = await stick(user)
    poll = await polling(user, sticky)
    await user.call("shutdown_worker", sticky_task_queue=sticky["name"], identity="mine")
    assert not (await poll).task_token
    await handle.signal("poke")
    assert (await user.take_task()).history.events[0].event_id == 1


async def test_a_second_worker_carries_on_from_the_first(user):
    async with user.worker(Inbox):
        handle = await user.start(Inbox.run)
        await handle.execute_update(Inbox.add, "first")
    await handle.signal(Inbox.put, "stop")
    async with user.worker(Inbox):
        assert await handle.result() == ["first", "stop"]


async def test_the_next_task_comes_in_the_reply_and_is_not_also_queued(user):
    handle = await user.start()
    task = await user.take_task()
    await handle.signal("poke")
    following = (await user.finish(task, return_new_workflow_task=True)).workflow_task
    assert names(following.history.events) == "TaskCompleted ExecutionSignaled TaskScheduled TaskStarted"
    assert await backlog(user) == 0
    await user.finish(following)


async def test_an_eager_activity_comes_in_the_reply_and_is_not_also_queued(user):
    await user.start()
    commands = [schedule_activity("eager", request_eager_execution=True), schedule_activity("queued")]
    (eager,) = (await user.finish(await user.take_task(), *commands)).activity_tasks
    assert (eager.activity_id, (await user.take_activity()).activity_id) == ("eager", "queued")
    assert await backlog(user, ACTIVITY) == 0
    await user.complete_activity(eager)


async def test_an_eager_start_runs_on_the_starters_own_worker(user):
    async with user.worker(Echo, activities=[echo]):

        async def started_eagerly():
            # The SDK asks only once its worker is ready.
            handle = await user.start(Echo.run, "Ada", request_eager_start=True)
            assert await handle.result() == "Ada"
            start = (await handle.fetch_history()).events[0]
            return start.workflow_execution_started_event_attributes.eager_execution_accepted

        await eventually(started_eagerly)


async def test_an_eager_task_that_is_dropped_times_out_and_is_queued(user, clock):
    start = {"workflow_id": unique(), "workflow_type": {"name": "by-hand"}, "task_queue": {"name": user.queue}}
    reply = await user.call("start_workflow_execution", request_eager_execution=True, **start)
    assert names(reply.eager_workflow_task.history.events) == "ExecutionStarted TaskScheduled TaskStarted"
    clock.skip(10)
    assert (await user.take_task()).attempt == 2
    with refused("NOT_FOUND"):
        await user.finish(reply.eager_workflow_task)


async def test_a_worker_that_lost_its_cache_can_read_the_events_of_a_retry(user):
    handle = await user.start()
    await user.call("respond_workflow_task_failed", task_token=(await user.take_task()).task_token, failure=error())
    retry = await user.take_task()
    assert await history(handle) == names(retry.history.events)
    assert retry.history.events[-1].event_id == retry.started_event_id == 6


async def test_runs_are_taken_by_priority(user):
    handles = {key: await user.start(priority=Priority(priority_key=key)) for key in (5, 1, 3)}
    assert await backlog(user) == 3
    taken = [(await user.take_task()).workflow_execution.workflow_id for _ in handles]
    assert taken == [handles[key].id for key in (1, 3, 5)]


async def test_a_runs_priority_can_be_raised_while_it_waits(user):
    await user.start()
    raised = await user.start()
    await user.call(
        "update_workflow_execution_options",
        workflow_execution=execution(raised),
        workflow_execution_options={"priority": {"priority_key": 1}},
        update_mask={"paths": ["priority"]},
    )
    assert (await user.take_task()).workflow_execution.workflow_id == raised.id


async def test_a_rate_limit_that_is_set_on_a_queue_is_shown_in_its_description(user):
    limit = {"rate_limit": {"requests_per_second": 5}}
    await user.call(
        "update_task_queue_config", task_queue=user.queue, task_queue_type=ACTIVITY, update_queue_rate_limit=limit
    )

    async def shown():
        queue = {"name": user.queue}
        described = await user.call(
            "describe_task_queue", task_queue=queue, task_queue_type=ACTIVITY, report_config=True
        )
        return described.config.queue_rate_limit.rate_limit.requests_per_second == 5

    await eventually(shown, 20)


async def test_a_poll_with_nothing_to_give_ends_in_an_empty_success(user):
    assert not (await before_deadline(user.take_activity)).task_token


async def test_one_transfer_task_delivered_three_times_starts_once_for_each_attempt(user, server, clock):
    await user.started(schedule_activity())
    history_role = server.history.handlers
    partition = Partition(namespace="default", task_queue=user.queue, kind=ACTIVITY)

    async def waiting():
        return (await history_role.call(calls.LIST_BACKLOG, ListBacklogRequest(partition=partition, limit=9))).tasks

    offers = []
    for attempt in (1, 2):
        offers += await eventually(waiting)
        starts = [StartTaskRequest(partition=partition, task=offer) for offer in offers * 3]
        answers = await asyncio.gather(
            *(history_role.call(calls.START_ACTIVITY_TASK, start) for start in starts), return_exceptions=True
        )
        (task,) = [answer for answer in answers if not isinstance(answer, Exception)]
        assert task.attempt == attempt
        await user.call("respond_activity_task_failed", task_token=task.task_token, failure=error())
        clock.skip(1)
