import asyncio

from temporalio.api.workflowservice import v1 as api

from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import prefix_range
from perdure_cluster.store.sqlite import SqliteStore
from perdure_operator.frontend.api.builds import MAX_UNUSED, BuildRegistry
from perdure_protocol import calls
from perdure_protocol.calls import builds
from perdure_protocol.endpoint import Handlers
from perdure_protocol.proto.builds_pb2 import FindBuildRequest, RecordBuildRequest, ServedBuilds
from perdure_protocol.util.clock import Clock
from tests.integration.operator.frontend.workflows import listed
from tests.support.processes import eventually

PREFIX = b"/perdure/builds/"


class MovableClock(Clock):
    ahead = 0

    def now(self):
        return super().now() + self.ahead


async def test_a_queue_is_forgotten_once_it_has_no_worker_and_no_run(server, client, stack):
    store, clock, handlers = SqliteStore(None, None), MovableClock(), Handlers()
    stack.push_async_callback(store.close)
    (remembered := BuildRegistry(store, server.frontend, clock)).register(handlers)

    async def queues_after(nanoseconds):
        clock.ahead += nanoseconds
        await remembered.forget_unused()
        (page,) = await store.read([prefix_range(PREFIX)])
        return {item.key.rpartition(b"/")[2].decode() for item in page.items}

    for task_queue in ("has-run", "has-worker", "restarted", "gone", "also/gone"):
        await handlers.call(
            builds.RECORD_BUILD, RecordBuildRequest(namespace="default", task_queue=task_queue, build_id="1")
        )
    await handlers.call(builds.RECORD_BUILD, RecordBuildRequest(namespace="absent", task_queue="lost", build_id="1"))
    await DocumentStore(store, PREFIX, ServedBuilds).update(
        "default", "format-1", change=lambda _: ServedBuilds(build_ids=["1"])
    )
    await client.start_workflow("any", id="run", task_queue="has-run")
    await listed(client, "", 1)
    queue = {"namespace": "default", "task_queue": {"name": "has-worker"}}
    poll = asyncio.ensure_future(
        server.frontend.call(calls.POLL_WORKFLOW_TASK, api.PollWorkflowTaskQueueRequest(**queue))
    )
    stack.callback(poll.cancel)

    async def polled():
        return (await server.frontend.call(calls.DESCRIBE_TASK_QUEUE, api.DescribeTaskQueueRequest(**queue))).pollers

    await eventually(polled)

    assert len(await queues_after(MAX_UNUSED // 2)) == 7
    find = FindBuildRequest(namespace="default", task_queue="restarted", build_id="1")
    assert (await handlers.call(builds.FIND_BUILD, find)).has_served
    assert await queues_after(MAX_UNUSED * 3 // 4) == {"has-run", "has-worker", "restarted", "format-1"}
    assert await queues_after(2 * MAX_UNUSED) == {"has-run", "has-worker"}
