"""What the handlers work with."""

from collections.abc import Callable
from dataclasses import dataclass

from perdure_cluster.deployments import Deployments
from perdure_cluster.namespaces import Namespaces
from perdure_cluster.policies import Policies
from perdure_controller.host.events import Events
from perdure_controller.host.intake import Intake
from perdure_controller.host.placement import Placement
from perdure_controller.host.runs import Runs
from perdure_controller.machine import starting
from perdure_controller.queues.purging import Purger
from perdure_controller.storage.loading import RunReader
from perdure_protocol.endpoint import Routes


@dataclass(frozen=True, slots=True)
class Context:
    runs: Runs
    intake: Intake
    store: RunReader
    events: Events
    placement: Placement
    purger: Purger
    routes: Routes
    namespaces: Namespaces
    deployments: Deployments
    policies: Policies
    new_id: Callable[[], str]
    check_space: Callable[..., None]

    def new_run_id(self) -> str:
        return starting.new_run_id(self.runs.clock.now(), self.new_id())

    def may_cross(self, caller: str, namespace: str, operation: str, name: str) -> bool:
        """Whether a workflow in the caller's namespace may do this in the other."""
        return caller == namespace or self.policies.rules(namespace).admits_namespace(caller, operation, name)
