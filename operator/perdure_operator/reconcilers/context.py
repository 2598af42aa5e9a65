"""The dependencies that all reconcilers share."""

from perdure_operator.kube.api import ResourceApi
from perdure_operator.kube.cache import ResourceCache
from perdure_operator.reconcilers.start_request import NamespaceProvisioner
from perdure_operator.reconcilers.status import StatusWriter
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.util.background import Background
from perdure_protocol.util.clock import Clock


class ReconcilerContext:
    def __init__(self, engine: Endpoint, api: ResourceApi, clock: Clock) -> None:
        self.engine = engine
        self.clock = clock
        self.cache = ResourceCache(api)
        self.status_writer = StatusWriter(self.cache, clock)
        self.namespaces = NamespaceProvisioner(engine)
        self.background = Background()
