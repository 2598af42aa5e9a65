"""Worker: passes the replay gate, serves a task queue, and shuts down gracefully."""

import asyncio
import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, Self

from temporalio.api.deployment.v1 import WorkerDeploymentOptions
from temporalio.api.enums.v1 import TaskQueueType, WorkerVersioningMode
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, GetClusterInfoRequest, ShutdownWorkerRequest

from perdure.activities import Activity
from perdure.catalog import Catalog, by_name
from perdure.client.client import Client
from perdure.dependencies import Provider, by_type, open_all
from perdure.options import Versioning, choose
from perdure.worker.activity_tasks import ActivityTasks
from perdure.worker.processes import ProcessPool
from perdure.worker.replay_gate import check_replay_gate, fingerprint
from perdure.worker.status_report import StatusReport
from perdure.worker.worker_context import WorkerContext
from perdure.worker.workflow_tasks import WorkflowTasks
from perdure.workflows import VERSIONING, Workflow
from perdure_protocol import calls
from perdure_protocol.errors import RETRYABLE, CallError, DeadlineExceeded, FailedPrecondition, NotFound
from perdure_protocol.names import WORKER_PROTOCOL

if TYPE_CHECKING:
    from prometheus_client.core import Metric
from perdure.logs import log

# How long a stopping worker waits for its polls to return, and again for its last outcomes to be sent.
_SHUTDOWN_WAIT_SECONDS = 2


class Worker:
    """Serves a task queue for as long as its `async with` lasts: these workflows and activities, and all definitions.

    Entering raises ReplayGateClosed if this build is new to the queue and diverges from its open runs.
    """

    def __init__(
        self,
        client: Client,
        *,
        task_queue: str,
        workflows: Iterable[Workflow[..., Any]] = (),
        activities: Iterable[Activity[..., Any]] = (),
        dependencies: Iterable[Provider] = (),
        only: Literal["workflows", "activities"] | None = None,
        workflow_slots: int = 200,
        activity_slots: int = 200,
        processes: int | None = None,
        cached_runs: int = 2000,
        grace: float = 25,
        build_id: str | None = None,
        deployment: str | None = None,
        versioning: Versioning = "pinned",
        replay_gate: bool = True,
        stuck_after: float | None = 3,
        threads: concurrent.futures.Executor | None = None,
    ) -> None:
        if workflow_slots < 2 or activity_slots < 1 or cached_runs < 0:
            raise ValueError("A worker needs at least 2 workflow slots, 1 activity slot and 0 cached runs.")
        if processes is not None and processes < 1:
            raise ValueError("A worker's pool needs at least 1 process.")
        if not task_queue:
            raise ValueError("A worker needs a task queue.")
        choose("versioning", versioning, VERSIONING)
        choose("only", only or "workflows", dict.fromkeys(["workflows", "activities"]))
        self.task_queue = task_queue
        self._client = client
        self._catalog = Catalog(workflows, client.tuning, client.connection.codec, client.connection.middleware)
        self._activities = by_name(activities, Activity)
        self._providers = by_type(dependencies)
        self.build_id = build_id or fingerprint(self._catalog.workflows.values())
        self._only = only
        self._workflow_slots = workflow_slots
        self._activity_slots = activity_slots
        self._processes = processes or os.cpu_count() or 1
        self._cached_runs = cached_runs
        self._grace = grace
        self._versioning = versioning if deployment else None
        self._deployment = WorkerDeploymentOptions()
        if deployment:
            self._deployment.deployment_name, self._deployment.build_id = deployment, self.build_id
            self._deployment.worker_versioning_mode = WorkerVersioningMode.WORKER_VERSIONING_MODE_VERSIONED
        self._replay_gate = replay_gate
        self._stuck_after = stuck_after
        self._threads = threads
        self._workflow_tasks: WorkflowTasks | None = None
        self._activity_tasks: ActivityTasks | None = None

    @property
    def busy(self) -> int:
        """How many activities and workflow tasks are in progress."""
        activities, workflows = self._activity_tasks, self._workflow_tasks
        return (activities.busy if activities else 0) + (workflows.cache.in_use if workflows else 0)

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as cleanup:
            if self._stuck_after:
                self._catalog.deadlock_detector.start(self._stuck_after)
                cleanup.callback(self._catalog.deadlock_detector.stop)
            await self._reach_server()
            if self._catalog.workflows and self._only != "activities":
                await check_replay_gate(
                    self._client, self._catalog, self.task_queue, self.build_id, self._deployment, self._replay_gate
                )
            providers = () if self._only == "workflows" else self._providers.values()
            self._start(await open_all(providers, cleanup), cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        async with self._cleanup:
            await self._stop(0 if kind else self._grace)

    async def run(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Serves until it is cancelled, and then stops gracefully."""
        await self.__aenter__()
        try:
            on_ready()
            await asyncio.Event().wait()
        finally:
            await self.__aexit__(None)

    def collect(self) -> "list[Metric]":
        """Makes a worker a Prometheus collector: `prometheus_client.REGISTRY.register(worker)`."""
        workflows, activities = self._workflow_tasks, self._activity_tasks
        if not (workflows or activities):
            return []
        cached = len(workflows.cache) if workflows else 0
        running = len(activities.heartbeats.running) - len(activities.slotless) if activities else 0
        slots = self._activity_slots if activities else 0
        return list(self._context.counters.collect(self._client.namespace, self.task_queue, cached, running, slots))

    async def _reach_server(self) -> None:
        """In a cluster, a worker can come up before the engine is up or upgraded, or its namespace is registered."""
        request = DescribeNamespaceRequest(namespace=self._client.namespace)
        last_warning = None
        while True:
            try:
                await self._client.connection.call(calls.DESCRIBE_NAMESPACE, request, 1)
                await self._check_server_version()
                return
            except (*RETRYABLE, DeadlineExceeded, FailedPrecondition, NotFound) as error:
                if last_warning is not type(error):
                    last_warning = type(error)
                    log.warning("Waiting to take tasks: %s", error)
            await asyncio.sleep(0.2)

    async def _check_server_version(self) -> None:
        """An older server would start activities for this worker in a form that it does not read."""
        server = await self._client.connection.call(calls.GET_CLUSTER_INFO, GetClusterInfoRequest(), 1)
        if WORKER_PROTOCOL not in server.supported_clients:
            raise FailedPrecondition("The server is older than this worker. Upgrade the server.")

    def _start(self, dependencies: dict[type, Any], cleanup: contextlib.AsyncExitStack) -> None:
        # The definition compiler is slow to import, and a process with only a client never needs it.
        from perdure.definitions import BuiltIns

        self._context = context = WorkerContext(self._client, self.task_queue, self._deployment)
        context.dependencies = dependencies
        context.background.spawn(context.session.keep_alive())
        if context.values:
            from perdure.large_values.expiry import sweep_forever

            context.background.spawn(sweep_forever(context.values, context.connection))
        built_ins = BuiltIns(self._client, self.task_queue)
        cleanup.push_async_callback(built_ins.close)
        if self._only != "workflows":
            threads = self._threads
            if threads is None:
                threads = concurrent.futures.ThreadPoolExecutor(self._activity_slots, "perdure-activity")
                cleanup.callback(threads.shutdown, wait=False)
            context.background.spawn(built_ins.run())
            built_in = by_name(built_ins.activities, Activity)
            own = self._with_processes(cleanup)
            self._activity_tasks = ActivityTasks(context, own, built_in, self._activity_slots, threads)
            self._activity_tasks.start()
            cleanup.callback(self._activity_tasks.heartbeats.close)
        if self._only != "activities":
            self._workflow_tasks = WorkflowTasks(
                context, self._catalog, self._activity_tasks, self._workflow_slots, self._cached_runs, self._versioning
            )
            self._workflow_tasks.own_queries = built_ins.queries
            self._workflow_tasks.start()
            cleanup.callback(self._workflow_tasks.cache.clear)
            if self._activity_tasks:
                self._activity_tasks.fast_path = self._workflow_tasks
        self._status_report = StatusReport(context, self.build_id, self._workflow_tasks, self._activity_tasks)
        context.background.spawn(self._status_report.run())
        cleanup.push_async_callback(context.background.close)

    def _with_processes(self, cleanup: contextlib.AsyncExitStack) -> dict[str, Activity[..., Any]]:
        """The worker's own activities, with those that run in a process served by its pool."""
        pool = ProcessPool(self._processes, self._client.connection.encrypts)
        cleanup.callback(pool.close)
        return {name: pool.serve(each) if each.process else each for name, each in self._activities.items()}

    async def _stop(self, grace: float) -> None:
        context, workflows, activities = self._context, self._workflow_tasks, self._activity_tasks
        context.stopping = True
        ends = context.clock() + grace
        pollers = [*(workflows.pollers if workflows else ()), *(activities.pollers if activities else ())]
        if activities:
            # Wakes the polls that wait for a slot.
            activities.slots.release(len(activities.pollers))
            for attempt in activities.slotless:
                attempt.stop("worker_stopping")
        # A cancelled poll could lose a task that was just started, so the server is asked to answer them instead.
        for _ in range(_SHUTDOWN_WAIT_SECONDS * 4):
            if not await self._end_polls():
                break
            _, still_polling = await asyncio.wait(pollers, timeout=0.25)
            if not still_polling:
                break
        context.session.drop_polls()
        if activities:
            await _wait_for_all(activities.unfinished, ends - context.clock())
            for attempt in activities.heartbeats.running:
                attempt.stop("worker_stopping", abandon_thread=True)
            await _wait_for_all(activities.unfinished, _SHUTDOWN_WAIT_SECONDS)
            for attempt in activities.heartbeats.running:
                # The attempt is cancelled again as the worker closes, and must not then wait to report.
                attempt.stop_reason = "lost"
        await _wait_for_all(dict.fromkeys(pollers), min(ends - context.clock(), _SHUTDOWN_WAIT_SECONDS))

    async def _end_polls(self) -> bool:
        request = ShutdownWorkerRequest(
            sticky_task_queue=self._workflow_tasks.sticky_queue if self._workflow_tasks else "",
            worker_instance_key=self._context.session.key,
            task_queue=self.task_queue,
            task_queue_types=[TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW, TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY],
        )
        request.worker_heartbeat.worker_instance_key = self._status_report.key
        try:
            async with asyncio.timeout(_SHUTDOWN_WAIT_SECONDS):
                await self._context.connection.endpoint.call(
                    calls.SHUTDOWN_WORKER, self._context.with_identity(request)
                )
        except (CallError, TimeoutError) as error:
            log.debug("Could not tell the server of the stop: %r", error)
            return False
        return True


async def _wait_for_all(tasks: dict[asyncio.Task[None], None], seconds: float) -> None:
    """Waits for tasks, those that are added meanwhile included."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while unfinished := [task for task in tasks if not task.done()]:
                await asyncio.wait(unfinished)
