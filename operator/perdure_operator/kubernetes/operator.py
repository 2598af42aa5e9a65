"""The operator: while this replica holds the Lease, it watches the cluster and reconciles."""

import asyncio
import logging
from contextlib import AsyncExitStack
from pathlib import Path

from perdure_operator.kubernetes.api import ApiError, Stale
from perdure_operator.kubernetes.cluster import ClusterApi
from perdure_operator.kubernetes.connection import Connection, context_namespace
from perdure_operator.kubernetes.lease import Lease
from perdure_operator.kubernetes.reconcilers import Reconcilers
from perdure_operator.kubernetes.watching import keep_resyncing, resync, watch
from perdure_protocol.clock import Clock
from perdure_protocol.endpoint import Endpoint

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


async def run_operator(engine: Endpoint, kubeconfig: Path, identity: str) -> None:
    """Runs until cancelled. Raises InvalidArgument at once if the kubeconfig is unusable."""
    async with AsyncExitStack() as stack:
        connection = await Connection.open(kubeconfig)
        stack.push_async_callback(connection.close)
        lease = Lease(connection, context_namespace(kubeconfig), identity)
        stack.push_async_callback(lease.release)
        while True:
            await lease.acquire()
            log.info("This replica now reconciles resources")
            async with asyncio.TaskGroup() as tasks:
                leading = tasks.create_task(_lead(engine, connection, kubeconfig))
                await lease.keep()
                leading.cancel()
            log.warning("Another replica has taken over the resources")


async def _lead(engine: Endpoint, connection: Connection, kubeconfig: Path) -> None:
    clock = Clock()
    api = ClusterApi(connection, clock)
    reconcilers = Reconcilers(engine, api, clock)
    while True:
        try:
            await resync(api, reconcilers.cache)
            break
        except Stale:
            log.warning("Waiting for Perdure's CustomResourceDefinitions: run `kubectl apply -f crds/`")
        except ApiError as error:
            log.warning("Cannot list resources: %s", error)
        await asyncio.sleep(_RETRY_SECONDS)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(reconcilers.run())
        tasks.create_task(keep_resyncing(api, reconcilers.cache))
        tasks.create_task(watch(kubeconfig, reconcilers.cache))
