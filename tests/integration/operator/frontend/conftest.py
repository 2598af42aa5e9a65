import pytest
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from tests.integration.operator.frontend.workflows import QUEUE, WORKFLOWS


@pytest.fixture
async def client(server):
    """Temporal's own client."""
    return await Client.connect(server.address)


@pytest.fixture
async def worker(client):
    async with Worker(client, task_queue=QUEUE, workflows=WORKFLOWS, workflow_runner=UnsandboxedWorkflowRunner()):
        yield
