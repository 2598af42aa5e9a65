"""Routing and shard ownership on the inline store, in virtual time."""

import asyncio
import contextlib
import functools

import pytest

from perdure_cluster.ownership.routing import MOVE_SECONDS, ClusterRoutes, partition_key
from perdure_cluster.ownership.shards import HAND_OVER_SECONDS
from perdure_cluster.store.interface import StoreUnavailable
from perdure_cluster.store.list_watch import RELIST_SECONDS
from perdure_cluster.store.sqlite import SqliteStore
from perdure_protocol import calls
from perdure_protocol.endpoint import deadline
from perdure_protocol.errors import Moved, NotFound, Unavailable
from perdure_protocol.names import SHARDS
from perdure_protocol.proto.roles_pb2 import Partition
from perdure_protocol.tuning import DEFAULT_TUNING
from tests.support.hosts import Host, Intercepted
from tests.support.virtual_time import run_in_virtual_time

WORKFLOWS = [f"workflow-{n}" for n in range(40)]
PARTITIONS = [Partition(namespace="default", task_queue=f"queue-{n}") for n in range(40)]


def in_virtual_time(test):
    @functools.wraps(test)
    def run(**arguments):
        run_in_virtual_time(asyncio.wait_for(test(**arguments), 3600))

    return run


def now():
    return asyncio.get_running_loop().time()


class Connection:
    def __init__(self, hosts, address, service):
        self._reach = lambda: hosts[address].local[service.lower()]
        self._calls = []
        self.closed = False

    async def call(self, call, request):
        self._calls.append(answer := asyncio.ensure_future(self._reach().call(call, request)))
        try:
            return await answer
        except asyncio.CancelledError:
            raise Unavailable("The connection was closed.") from None

    async def close(self):
        self.closed = True
        for answer in self._calls:
            answer.cancel()


class Role:
    def __init__(self, name, owns):
        self._name = name
        self._owns = owns

    async def call(self, call, request):
        if not self._owns(request):
            raise Moved("Not here.")
        return self._name


class RoutingHost(Host):
    """Each of its roles answers with the host's name, if it owns what is asked for."""

    def __init__(self, cluster, name, **options):
        super().__init__(cluster.store, name, **options)
        self.name = name
        self.connections = []
        self.local = {
            "history": Role(name, lambda workflow: self.ownership.owns(DEFAULT_TUNING.shard_of("default", workflow))),
            "matching": Role(name, lambda partition: self.membership.owns("matching", partition_key(partition))),
        }
        self._hosts = cluster.hosts
        self.routes = ClusterRoutes(cluster.store, self.membership, self.local, self._connect, DEFAULT_TUNING)

    def _connect(self, address, service):
        self.connections.append(Connection(self._hosts, address, service))
        return self.connections[-1]

    def describe(self, workflow):
        return self.routes.history("default", workflow).call(calls.DESCRIBE, workflow)

    def poll(self, partition):
        return self.routes.matching(partition).call(calls.POLL_ACTIVITY_TASK, partition)


class Cluster(contextlib.AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.store = Intercepted(SqliteStore(None, None))
        self.hosts = {}

    async def add(self, name, **options):
        host = self.hosts[f"{name}:7233"] = await self.enter_async_context(RoutingHost(self, name, **options))
        host.background.spawn(host.routes.run())
        await host.ownership.settled()
        await asyncio.sleep(0.1)
        return host


@in_virtual_time
async def test_a_lone_host_calls_itself_directly():
    async with Cluster() as cluster:
        host = await cluster.add("a")
        assert [await host.describe("w"), await host.poll(PARTITIONS[0])] == ["a", "a"]
        assert host.routes.history_hosts() == [host.local["history"]]
        assert not host.connections


@in_virtual_time
async def test_every_host_finds_the_same_owners_with_one_connection_for_each_role():
    async with Cluster() as cluster:
        hosts = [await cluster.add(name) for name in "abc"]
        front = await cluster.add("front", roles=["frontend"])
        started = now()

        owners = [
            await asyncio.gather(*map(host.describe, WORKFLOWS), *map(host.poll, PARTITIONS))
            for host in (*hosts, front)
        ]

        assert owners == [owners[0]] * 4
        assert set(owners[0][:40]) == set(owners[0][40:]) == {"a", "b", "c"}
        assert now() == started
        assert len(front.routes.history_hosts()) == len(front.routes.matching_hosts()) == 3
        assert len(front.connections) == 6
        await front.routes.close()
        assert all(connection.closed for connection in front.connections)


@in_virtual_time
async def test_calls_wait_out_a_move():
    async with Cluster() as cluster:
        a = await cluster.add("a")
        await a.ownership.hand_over()
        waiting = asyncio.gather(*map(a.describe, WORKFLOWS))
        await asyncio.sleep(MOVE_SECONDS - 1)
        await cluster.add("b")
        assert set(await waiting) == {"b"}


@pytest.mark.parametrize("patience, waited", [(None, MOVE_SECONDS), (2, 2)])
@in_virtual_time
async def test_a_call_with_no_owner_gives_up(patience, waited):
    async with Cluster() as cluster:
        front = await cluster.add("front", roles=["frontend"])
        started = now()
        deadline.set(patience and started + patience)
        with pytest.raises(Unavailable, match="No host is serving shard"):
            await front.describe("w")
        assert now() - started == pytest.approx(waited, abs=0.01)


@pytest.mark.parametrize("error", [NotFound("No such run."), Unavailable("It may have been applied.")])
@in_virtual_time
async def test_other_errors_are_not_retried(error):
    attempts = []

    def refuse(request):
        attempts.append(request)
        raise error

    async with Cluster() as cluster:
        host = await cluster.add("a")
        host.local["history"] = Role("a", refuse)
        with pytest.raises(type(error), match=error.message):
            await host.describe("w")
        assert attempts == ["w"]


@in_virtual_time
async def test_a_call_that_is_open_on_a_host_fails_when_the_host_leaves():
    async with Cluster() as cluster:
        frozen, front = await cluster.add("frozen"), await cluster.add("front", roles=["frontend"])
        frozen.local["history"].call = lambda *_: asyncio.Event().wait()
        stuck = asyncio.ensure_future(front.describe("w"))
        await asyncio.sleep(60)
        assert not stuck.done()

        await frozen.background.close()

        with pytest.raises(Unavailable, match="closed"):
            await stuck


@in_virtual_time
async def test_shards_move_even_if_no_watch_delivers():
    async with Cluster() as cluster:
        cluster.store.silence_watches()
        a, b = await cluster.add("a"), await cluster.add("b")
        assert len(a.shards) + len(b.shards) == SHARDS
        await asyncio.sleep(3 * RELIST_SECONDS)
        assert set(await asyncio.gather(*map(a.describe, WORKFLOWS))) == {"a", "b"}


@in_virtual_time
async def test_a_hand_over_does_not_wait_for_ever_on_a_dead_store():
    async def refuse(writes, guards=()):
        raise StoreUnavailable("down")

    async with Cluster() as cluster:
        host = await cluster.add("a")
        cluster.store.commit = refuse
        started = now()
        await host.ownership.hand_over()
        assert now() - started == pytest.approx(HAND_OVER_SECONDS)
        assert not host.shards
