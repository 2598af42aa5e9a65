"""The dependencies that every handler of a call receives."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from perdure_cluster.registry.deployments import DeploymentRegistry
from perdure_cluster.registry.endpoints import EndpointRegistry
from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_cluster.registry.policies import PolicyRegistry
from perdure_controller.machine import workflow_start
from perdure_controller.shard.backpressure import Backpressure
from perdure_controller.shard.endpoint_router import EndpointRouter
from perdure_controller.shard.event_reader import EventReader
from perdure_controller.shard.purger import Purger
from perdure_controller.shard.runs import Runs
from perdure_controller.shard.start_limiter import StartLimiter
from perdure_controller.shard.version_router import VersionRouter
from perdure_controller.storage.reader import RunReader
from perdure_protocol.endpoint import Routes
from perdure_protocol.partitions import ClaimPoll


@dataclass(slots=True)
class HandlerContext:
    runs: Runs
    start_limiter: StartLimiter
    store: RunReader
    events: EventReader
    version_router: VersionRouter
    purger: Purger
    routes: Routes
    namespaces: NamespaceRegistry
    deployments: DeploymentRegistry
    policies: PolicyRegistry
    endpoints: EndpointRegistry
    endpoint_router: EndpointRouter
    new_id: Callable[[], str]
    backpressure: Backpressure
    # None if Matching runs in another process.
    claim_poll: ClaimPoll | None
    # One random id and a count make unique strings for far less than a random id each.
    _unique_strings: Iterator[str] = field(init=False)

    def __post_init__(self) -> None:
        prefix = self.new_id()
        self._unique_strings = (f"{prefix}/{count}" for count in itertools.count())

    def new_run_id(self) -> str:
        return workflow_start.new_run_id(self.runs.clock.now(), next(self._unique_strings))

    def allows_cross_namespace(self, caller: str, namespace: str, operation: str, name: str) -> bool:
        """Whether a workflow in the caller's namespace may do this in the other."""
        return caller == namespace or self.policies.rules(namespace).allows_namespace(caller, operation, name)
