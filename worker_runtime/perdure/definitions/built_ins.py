"""What every worker serves for definitions, beside the interpreter."""

from collections.abc import Awaitable, Callable
from typing import Any

from temporalio.api.common.v1 import WorkflowExecution

from perdure.activities import Activity
from perdure.client.client import Client
from perdure.definitions.activities import send_request
from perdure.definitions.cache import entry_reader
from perdure.definitions.config_maps import read_config_map
from perdure.definitions.containers.runner import ContainerRunner
from perdure.definitions.containers.settings import StepSettings
from perdure_model.presentation.step_logs import LOGS_QUERY


class BuiltIns:
    def __init__(self, client: Client, task_queue: str) -> None:
        self._containers = ContainerRunner(client, task_queue, StepSettings.from_environment())
        self.activities: list[Activity[..., Any]] = [send_request, read_config_map, entry_reader(client)]
        self.activities += self._containers.activities
        self.queries: dict[str, Callable[[WorkflowExecution, Any], Awaitable[Any]]] = {
            LOGS_QUERY: self._containers.logs.answer
        }

    async def run(self) -> None:
        """Cleans up after runs that have ended, until it is cancelled."""
        await self._containers.run()

    async def close(self) -> None:
        await self._containers.close()
