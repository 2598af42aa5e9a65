"""A Matching host in virtual time, with a History that only knows which activity tasks wait."""

import asyncio
import itertools

from temporalio.api.enums.v1 import TaskQueueKind, TaskQueueType
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.registry.deployments import DeploymentRegistry
from perdure_cluster.registry.policies import PolicyRegistry
from perdure_cluster.store.sqlite import SqliteStore
from perdure_matching.service import MatchingService
from perdure_protocol import calls
from perdure_protocol.conversions import priority_key
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import NotFound
from perdure_protocol.proto import roles_pb2 as roles
from perdure_protocol.proto.worker_pb2 import ReleaseTaskResponse
from perdure_protocol.tuning import DEFAULT_TUNING
from perdure_protocol.util.clock import Clock
from perdure_protocol.util.units import SECOND
from tests.support.virtual_time import run_in_virtual_time

WINDOW = DEFAULT_TUNING.matching_window
QUEUE = roles.Partition(namespace="default", task_queue="q", kind=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY)
STICKY = roles.Partition(namespace="default", task_queue="s", kind=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW, sticky=True)


def with_harness(test):
    """Runs an async test in virtual time, and gives it a MatchingHarness."""

    async def run():
        store = SqliteStore(None, None)
        harness = MatchingHarness(store)
        try:
            await asyncio.wait_for(test(harness), 36_000)
        finally:
            await harness.matching.close()
            await store.close()

    return lambda: run_in_virtual_time(run())


def now():
    return asyncio.get_running_loop().time()


class MatchingHarness(Clock):
    """It also stands in for Matching's clock, its routes and its membership."""

    def __init__(self, store):
        self.waiting = {}
        self.started = {}
        self.unstuck = []
        # Each is awaited, once, before History takes up a start.
        self.before_start = []
        self.owner = True
        self._on_members = []
        self._order = itertools.count()
        self._history = Handlers()
        self._history.add(calls.LIST_BACKLOG, self._list)
        self._history.add(calls.START_ACTIVITY_TASK, self._start)
        self._history.add(calls.RELEASE_TASK, self._release)
        self._history.add(calls.RESET_STICKY, self._unstick)
        self.matching = MatchingService(
            self, self, DeploymentRegistry(store), self, PolicyRegistry(store), DEFAULT_TUNING
        )
        self.matching.start()
        self.call = self.matching.handlers.call

    def schedule(self, *names, **priority):
        """Gives History tasks that Matching is not told of."""
        for name in names:
            when = self.now() + next(self._order)
            self.waiting[name] = roles.Task(workflow_id=name, run_id=name, scheduled_at=when, priority=priority)

    async def offer(self, *names, **priority):
        self.schedule(*names, **priority)
        await self.call(calls.OFFER_TASKS, roles.OfferTasksRequest(partition=QUEUE, tasks=map(self.waiting.get, names)))

    async def poll(self, worker="worker", rate=None):
        """The name of a task, or "" for an empty answer."""
        request = api.PollActivityTaskQueueRequest(
            namespace="default", task_queue={"name": "q"}, identity=worker, worker_instance_key=worker
        )
        if rate is not None:
            request.task_queue_metadata.max_tasks_per_second.value = rate
        return (await self.call(calls.POLL_ACTIVITY_TASK, request)).task_token.decode()

    async def take(self, count, **options):
        return [await self.poll(**options) for _ in range(count)]

    async def begin_poll(self, **options):
        poll = asyncio.create_task(self.poll(**options))
        await asyncio.sleep(0.1)
        return poll

    async def poll_sticky(self):
        queue = {"name": STICKY.task_queue, "kind": TaskQueueKind.TASK_QUEUE_KIND_STICKY}
        await self.call(
            calls.POLL_WORKFLOW_TASK, api.PollWorkflowTaskQueueRequest(namespace="default", task_queue=queue)
        )

    async def offer_sticky(self, name):
        """Says whether the offer was taken."""
        request = roles.OfferTasksRequest(partition=STICKY, tasks=[roles.Task(workflow_id=name, run_id=name)])
        return not (await self.call(calls.OFFER_TASKS, request)).abandoned

    async def poll_nexus(self, worker):
        request = api.PollNexusTaskQueueRequest(
            namespace="default", task_queue={"name": "q"}, worker_instance_key=worker
        )
        return (await self.call(calls.POLL_NEXUS_TASK, request)).task_token.decode()

    def shut_down(self, worker, **fields):
        queues = {"namespace": "default", "task_queue": "q", "sticky_task_queue": "s"}
        request = api.ShutdownWorkerRequest(identity=worker, worker_instance_key=worker, **queues | fields)
        return self.call(calls.SHUTDOWN_WORKER, request)

    def change_members(self, *, owner):
        self.owner = owner
        for callback in self._on_members:
            callback()

    def now(self):
        return int(now() * SECOND)

    def subscribe(self, callback):
        self._on_members.append(callback)

    def owns(self, role, key):
        return self.owner

    def history(self, namespace, workflow_id):
        return self._history

    def history_hosts(self):
        return [self._history]

    async def _list(self, request):
        tasks = sorted(self.waiting.values(), key=lambda task: (priority_key(task.priority), task.scheduled_at))
        return roles.ListBacklogResponse(tasks=tasks[: request.limit], total=len(tasks))

    async def _start(self, request):
        name = request.task.workflow_id
        await asyncio.sleep(0)
        if self.before_start:
            await self.before_start.pop(0)()
        if name not in self.waiting:
            raise NotFound("Activity task not found.")
        self.started[name] = self.waiting.pop(name)
        return api.PollActivityTaskQueueResponse(task_token=name.encode())

    async def _release(self, request):
        name = request.task_token.decode()
        del self.started[name]
        await self.offer(name)
        return ReleaseTaskResponse()

    async def _unstick(self, request):
        self.unstuck.append(request.execution.workflow_id)
        return api.ResetStickyTaskQueueResponse()


def numbered(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]
