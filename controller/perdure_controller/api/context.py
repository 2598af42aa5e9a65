"""What the handlers work with."""

from collections.abc import Callable
from dataclasses import dataclass

from perdure_cluster.deployments import Deployments
from perdure_cluster.namespaces import Namespaces
from perdure_cluster.reader import BatchedReader
from perdure_controller.host.events import Events
from perdure_controller.host.placement import Placement
from perdure_controller.host.runs import Runs


@dataclass(frozen=True, slots=True)
class Context:
    runs: Runs
    reader: BatchedReader
    events: Events
    placement: Placement
    namespaces: Namespaces
    deployments: Deployments
    new_id: Callable[[], str]
