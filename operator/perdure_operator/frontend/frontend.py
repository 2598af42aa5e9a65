"""A Frontend host: every call that clients and workers may make. It keeps no state of its own."""

from concurrent.futures import Executor
from functools import partial

from perdure_cluster.deployments import Deployments
from perdure_cluster.namespaces import Namespaces
from perdure_cluster.policies import Policies
from perdure_cluster.store import Store
from perdure_operator import namespaces as namespace_calls
from perdure_operator import schedules
from perdure_operator.batches import Batches
from perdure_operator.builds import Builds
from perdure_operator.definitions import Definitions
from perdure_operator.frontend import long_polls, system
from perdure_operator.frontend.admission import Admission
from perdure_operator.frontend.attendance import Attendance
from perdure_operator.frontend.deployment_calls import DeploymentCalls
from perdure_operator.frontend.executing import execute
from perdure_operator.frontend.narrowing import only_readable
from perdure_operator.frontend.policy_calls import PolicyCalls
from perdure_operator.frontend.queue_calls import QueueCalls
from perdure_operator.frontend.run_calls import RunCalls
from perdure_operator.tombstones import Tombstones
from perdure_operator.visibility import Queries, Visibility
from perdure_protocol import calls
from perdure_protocol.background import Background
from perdure_protocol.clock import Clock
from perdure_protocol.endpoint import Handlers, Routes


class Frontend:
    def __init__(
        self,
        store: Store,
        routes: Routes,
        namespaces: Namespaces,
        deployments: Deployments,
        policies: Policies,
        clock: Clock,
        executor: Executor | None,
    ) -> None:
        self.handlers = handlers = Handlers()
        self._background = Background()
        self._definitions = Definitions(store)
        self._attendance = Attendance(routes, self._background)
        queries = Queries(executor)
        self._visibility = Visibility(store, namespaces, queries, partial(only_readable, policies))
        self._batches = Batches(store, handlers, clock)
        self._builds = Builds(store, handlers, clock)
        tombstones = Tombstones(store)
        for part in (
            RunCalls(routes, namespaces, self._definitions, tombstones),
            QueueCalls(routes, namespaces, deployments, policies),
            DeploymentCalls(deployments, handlers, clock),
            PolicyCalls(policies, namespaces),
            self._attendance,
            self._visibility,
            self._batches,
            self._builds,
            self._definitions,
            tombstones,
        ):
            part.register(handlers)
        long_polls.follow_temporal(handlers, routes, clock)
        system.register(handlers)
        namespace_calls.register(handlers, namespaces)
        schedules.register(handlers, routes, namespaces, store, queries)
        Admission(policies, namespaces).guard(handlers)
        handlers.add(calls.EXECUTE, partial(execute, handlers))

    def start(self) -> None:
        for part in (self._definitions, self._attendance, self._batches, self._builds):
            self._background.spawn(part.run())

    async def close(self) -> None:
        await self._background.close()
        await self._visibility.close()
