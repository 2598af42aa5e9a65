"""A Temporal server as the source of an import, through its public API."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from datetime import timedelta
from typing import Any, TypeVar

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.history.v1 import History, HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api
from temporalio.service import ConnectConfig, RPCError, RPCStatusCode, ServiceClient, TLSConfig

from perdure_cli.exit_codes import CommandExit, ExitCode
from perdure_cli.importing.obstacles import CannotMove
from perdure_cli.importing.source import Run, Source
from perdure_protocol.conversions import CLOSE_EVENT
from perdure_protocol.credentials import Tls
from perdure_protocol.names import WORKER_PROTOCOL

Response = TypeVar("Response")

IDENTITY = "perdure-import"
_CALL_TIMEOUT = timedelta(seconds=60)
_LIST_PAGE = 1000
# A poll lasts a minute, and Temporal shows when each worker's last one began or ended.
_POLLER_SECONDS = 70
_EXIT_CODES = {
    RPCStatusCode.INVALID_ARGUMENT: ExitCode.BAD_INPUT,
    RPCStatusCode.NOT_FOUND: ExitCode.NOT_FOUND,
    RPCStatusCode.UNAUTHENTICATED: ExitCode.DENIED,
    RPCStatusCode.PERMISSION_DENIED: ExitCode.DENIED,
    RPCStatusCode.UNAVAILABLE: ExitCode.UNREACHABLE,
    RPCStatusCode.DEADLINE_EXCEEDED: ExitCode.TIMED_OUT,
}


class SourceError(CommandExit):
    def __init__(self, error: RPCError) -> None:
        super().__init__(_EXIT_CODES.get(error.status, ExitCode.REFUSED), f"Temporal: {error.message}")
        self.status = error.status


class TemporalSource(Source):
    def __init__(self, client: ServiceClient, described: api.DescribeNamespaceResponse, filter: str | None) -> None:
        self.namespace, self.namespace_id = described.namespace_info.name, described.namespace_info.id
        self.settings = described
        self.service = client.workflow_service
        self.operator = client.operator_service
        self.filter = filter

    @classmethod
    async def connect(
        cls, address: str, namespace: str, tls: Tls | None, api_key: str | None, filter: str | None
    ) -> "TemporalSource":
        config = ConnectConfig(target_host=address, api_key=api_key, tls=_tls_config(tls), identity=IDENTITY)
        try:
            client = await ServiceClient.connect(config)
        except (RuntimeError, ValueError) as error:
            raise CommandExit(ExitCode.UNREACHABLE, f"No Temporal server answers at {address}.\n{error}") from None
        # Temporal's hosted service refuses this call.
        with contextlib.suppress(SourceError):
            cluster = await _call(client.workflow_service.get_cluster_info, api.GetClusterInfoRequest())
            if WORKER_PROTOCOL in cluster.supported_clients:
                # It does not show a closed run's pending children and activities, so they would be lost.
                raise CommandExit(ExitCode.BAD_INPUT, f"{address} is Perdure, and --from must name a Temporal server.")
        request = api.DescribeNamespaceRequest(namespace=namespace)
        return cls(client, await _call(client.workflow_service.describe_namespace, request), filter)

    async def call(self, method: Callable[..., Awaitable[Response]], request: Any) -> Response:
        """Fills in the namespace, and retries as Temporal's SDKs do. Raises SourceError."""
        request.namespace = self.namespace
        return await _call(method, request)

    async def find(self, method: Callable[..., Awaitable[Response]], request: Any) -> Response | None:
        try:
            return await self.call(method, request)
        except SourceError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None

    async def pages(self, method: Callable[..., Awaitable[Response]], request: Any) -> AsyncIterator[Response]:
        while True:
            page: Any = await self.call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token

    async def runs(self, *, closed: bool) -> AsyncIterator[WorkflowExecutionInfo]:
        # A paused run has a status of its own, which older servers refuse in a filter.
        query = f"CloseTime IS {'NOT ' if closed else ''}NULL" + (f" AND ({self.filter})" if self.filter else "")
        request = api.ListWorkflowExecutionsRequest(query=query, page_size=_LIST_PAGE)
        async for page in self.pages(self.service.list_workflow_executions, request):
            for info in page.executions:
                yield info

    async def describe(self, workflow_id: str, run_id: str = "") -> Run | None:
        request = api.DescribeWorkflowExecutionRequest()
        request.execution.workflow_id, request.execution.run_id = workflow_id, run_id
        description = await self.find(self.service.describe_workflow_execution, request)
        if description is None:
            return None
        run = Run(description)
        if not run.info.first_run_id:
            # Older servers have it only in the history.
            first = await anext(self.events(run))
            run.info.first_run_id = first.workflow_execution_started_event_attributes.first_execution_run_id
        return run

    async def events(self, run: Run) -> AsyncGenerator[HistoryEvent, None]:
        request = api.GetWorkflowExecutionHistoryRequest(execution=run.info.execution, skip_archival=True)
        try:
            async for page in self.pages(self.service.get_workflow_execution_history, request):
                for event in _events_in(page):
                    yield event
        except SourceError as error:
            if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.DATA_LOSS):
                raise
            raise CannotMove(f"Its history cannot be read. {error.message}", run.workflow_id) from None

    async def close_event(self, run: Run) -> HistoryEvent:
        request = api.GetWorkflowExecutionHistoryRequest(
            execution=run.info.execution, history_event_filter_type=CLOSE_EVENT, skip_archival=True
        )
        return _events_in(await self.call(self.service.get_workflow_execution_history, request))[-1]

    async def stop(self, run: Run) -> bool:
        """Temporal starts no retry and no next cron run after a termination, and first stores the buffered events."""
        request = api.TerminateWorkflowExecutionRequest(
            workflow_execution=run.info.execution, reason=self.stop_reason, identity=IDENTITY
        )
        return await self.find(self.service.terminate_workflow_execution, request) is not None

    async def is_polled(self, task_queue: str) -> bool:
        request = api.DescribeTaskQueueRequest(task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW)
        request.task_queue.name = task_queue
        pollers = (await self.call(self.service.describe_task_queue, request)).pollers
        return any(each.last_access_time.seconds > time.time() - _POLLER_SECONDS for each in pollers)


async def _call(method: Callable[..., Awaitable[Response]], request: Any) -> Response:
    try:
        return await method(request, retry=True, timeout=_CALL_TIMEOUT)
    except RPCError as error:
        raise SourceError(error) from None


def _events_in(page: api.GetWorkflowExecutionHistoryResponse) -> list[HistoryEvent]:
    """A server can be set to send its stored batches as they are."""
    batches = [page.history, *(History.FromString(blob.data) for blob in page.raw_history)]
    return [event for batch in batches for event in batch.events]


def _tls_config(tls: Tls | None) -> TLSConfig | bool:
    if tls is None:
        return False
    pem = tls.read()
    return TLSConfig(
        server_root_ca_cert=pem.ca, domain=tls.server_name, client_cert=pem.certificate, client_private_key=pem.key
    )
