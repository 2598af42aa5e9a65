"""The reconcilers of all kinds, over one cache."""

import asyncio

from perdure_operator.kubernetes.api import Api
from perdure_operator.kubernetes.context import Context
from perdure_operator.kubernetes.definitions import Definitions
from perdure_operator.kubernetes.executions import Executions
from perdure_operator.kubernetes.policies import Policies
from perdure_operator.kubernetes.schedules import Schedules
from perdure_operator.kubernetes.signals import Signals
from perdure_protocol.clock import Clock
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.resources.kinds import POLICIES


class Reconcilers:
    """Tell `cache` of the resources that exist, call `run`, and go on telling it of changes."""

    def __init__(self, engine: Endpoint, api: Api, clock: Clock) -> None:
        self._context = context = Context(engine, api, clock)
        self.cache = context.cache
        self._executions = Executions(context)
        policies = [Policies(context, kind) for kind in POLICIES]
        others: list[Policies | Definitions | Signals | Schedules] = [
            *policies,
            Definitions(context),
            Signals(context),
            Schedules(context),
        ]
        self._queues = [self._executions.queue, *(each.queue for each in others)]

    async def run(self) -> None:
        """Until cancelled."""
        try:
            await self._executions.recover()
            for queue in self._queues:
                queue.open()
            await asyncio.Future()
        finally:
            for queue in self._queues:
                queue.close()
            await self._context.background.close()
