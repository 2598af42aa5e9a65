"""A real Temporal server on loopback: the development server of Temporal's command line, with its data in memory."""

from pathlib import Path

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, ListSchedulesRequest, RegisterNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from tests.support.processes import Process, eventually, free_port
from tests.support.tools import require_program

_SETTINGS = (
    *(f"{name}=100000" for name in ("frontend.rps", "frontend.namespaceRPS", "history.rps", "matching.rps")),
    "frontend.namespaceRPS.visibility=100000",
    "frontend.enableServerVersionCheck=false",
    "frontend.WorkflowPauseEnabled=true",
    # Otherwise a stopping worker can lose a task, and is listed as a poller for minutes.
    "frontend.enableCancelWorkerPollsOnShutdown=true",
    'system.namespaceCacheRefreshInterval="200ms"',
)


class TemporalServer(Process):
    def __init__(self, directory):
        self.program = require_program("temporal")
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        command = [self.program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port]
        command += ["--log-level", "error", *(part for each in _SETTINGS for part in ("--dynamic-config-value", each))]
        super().__init__(command, Path(directory) / "temporal.log", ready="Server:")

    async def client(self, namespace="default"):
        return await Client.connect(self.address, namespace=namespace)

    async def new_namespace(self, name):
        """Returns its client."""
        client = await self.client(name)
        service = client.workflow_service
        retention = {"seconds": 5 * 86_400}
        await service.register_namespace(
            RegisterNamespaceRequest(namespace=name, workflow_execution_retention_period=retention)
        )

        async def is_known():
            try:
                await service.describe_namespace(DescribeNamespaceRequest(namespace=name))
                return await service.list_schedules(ListSchedulesRequest(namespace=name)) is not None
            except RPCError:
                return False

        await eventually(is_known, what=f"the namespace {name}")
        return client
