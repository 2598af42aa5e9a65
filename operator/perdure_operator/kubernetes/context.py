"""What the reconcilers share."""

from perdure_operator.kubernetes.api import Api
from perdure_operator.kubernetes.cache import Cache
from perdure_operator.kubernetes.starting import Namespaces
from perdure_operator.kubernetes.verdict import Reporter
from perdure_protocol.background import Background
from perdure_protocol.clock import Clock
from perdure_protocol.endpoint import Endpoint


class Context:
    def __init__(self, engine: Endpoint, api: Api, clock: Clock) -> None:
        self.engine = engine
        self.clock = clock
        self.cache = Cache(api)
        self.reporter = Reporter(self.cache, clock)
        self.namespaces = Namespaces(engine)
        self.background = Background()
