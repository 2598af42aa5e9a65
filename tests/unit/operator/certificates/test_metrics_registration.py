"""When the external metrics API is registered. The e2e suite shows what that does to a real API server."""

import base64
import itertools
from datetime import UTC, datetime, timedelta

from perdure_operator.certificates.api_service import MetricsRegistration
from perdure_operator.kube.api import ResourceNotFound
from perdure_operator.kube.client import KubeClient


class Cluster(KubeClient):
    def __init__(self):
        self.ready, self.reachable, self.ca, self.registered = True, True, "first", None
        self._registration = MetricsRegistration(self, "perdure-system")
        self._now = datetime(2030, 1, 1, tzinfo=UTC)

    async def request(self, method, path, body=None):
        if "/apiservices" not in path:
            fixed = {"apiVersion": "v1", "kind": "ClusterRole", "metadata": {"uid": "1"}}
            return fixed | {"data": {"ca.crt": self.ca}, "status": {"readyReplicas": int(self.ready)}}
        if method != "GET":
            self.registered = None if method == "DELETE" else body
            return {}
        if not self.registered:
            raise ResourceNotFound(path)
        condition = {"type": "Available", "status": str(self.ready and self.reachable)}
        return self.registered | {"metadata": {"resourceVersion": "1"}, "status": {"conditions": [condition]}}

    async def run(self, seconds):
        """Whether it was registered, in each second."""
        seen = []
        for _ in range(seconds):
            self._now += timedelta(seconds=1)
            await self._registration.reconcile(self._now)
            seen.append(self.registered is not None)
        return seen


async def test_it_is_registered_only_while_an_operator_is_ready():
    cluster = Cluster()
    cluster.ready = False
    assert not any(await cluster.run(100))
    cluster.ready = True
    assert all(await cluster.run(100))
    cluster.ready = False
    assert await cluster.run(100) == [True] * 30 + [False] * 70
    cluster.ready = True
    assert all(await cluster.run(100))


async def test_behind_a_firewall_it_is_tried_briefly_and_ever_less_often():
    cluster = Cluster()
    cluster.reachable = False
    spans = [len(list(span)) for _, span in itertools.groupby(await cluster.run(2500))]
    assert set(spans[0:16:2]) == {31}
    assert spans[1:16:2] == [15, 30, 60, 120, 240, 480, 600, 600]


async def test_it_follows_a_new_authority():
    cluster = Cluster()
    await cluster.run(1)
    cluster.ca = "second"
    await cluster.run(1)
    assert base64.b64decode(cluster.registered["spec"]["caBundle"]) == b"second"
