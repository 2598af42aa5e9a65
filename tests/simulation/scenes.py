"""For tests that place one fault exactly, on the simulation's cluster."""

import asyncio

from tests.simulation.cluster import ALL_ROLES
from tests.simulation.run import simulate


def play(scene, hosts=2):
    """Runs `scene(cluster, client)` on hosts that have settled."""

    class Director:
        def __init__(self, cluster, machine):
            self._arguments = cluster, cluster.client(machine)

        async def direct(self):
            await asyncio.sleep(1)
            await asyncio.wait_for(scene(*self._arguments), 200)

    violation = simulate(0, director=Director, layout=[ALL_ROLES] * hosts).violation
    assert not violation, violation


def kill_and_restart(cluster, server):
    server.kill()
    server.start()
