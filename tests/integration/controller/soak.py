"""Loads an etcd that has a small quota. The tests run it small, and benchmarks/capacity in full."""

import asyncio
import contextlib
import itertools
import random

from temporalio.api.enums.v1 import ResourceExhaustedCause
from temporalio.api.errordetails.v1 import ResourceExhaustedFailure

import perdure
from perdure_cluster.store.etcd import reserve
from perdure_cluster.store.interface import prefix_range
from perdure_protocol.errors import ResourceExhausted
from perdure_protocol.limits import MIB
from tests.integration import workflows as w
from tests.integration.harness import start, until_counted, worker_for
from tests.support.processes import eventually
from tests.workload.processes import Server

_STORAGE_LIMIT = ResourceExhaustedCause.RESOURCE_EXHAUSTED_CAUSE_PERSISTENCE_STORAGE_LIMIT
_AT_ONCE = 8
_TRIES = 10
# A run stores its payload four times.
_PAYLOADS_PER_QUOTA = 512


async def has_reserve(store):
    return (await store.read([prefix_range(reserve.RESERVE, 1)]))[0].total == reserve.PARTS


class _NoSpace(Exception):
    """In place of the refusal, which a client would retry for a minute."""


class _Load:
    def __init__(self, etcd, server, endpoint):
        self._endpoint = endpoint
        self._client = perdure.Client(self)
        self.quota = etcd.metric("etcd_server_quota_backend_bytes")
        self.finished = []
        self.refusals = 0
        self._etcd = etcd
        self._server = server
        self._numbers = itertools.count()
        self._written = self._largest_file = 0

    async def call(self, call, request):
        try:
            return await self._endpoint.call(call, request)
        except ResourceExhausted as error:
            if (detail := error.detail(ResourceExhaustedFailure)) and detail.cause == _STORAGE_LIMIT:
                raise _NoSpace from error
            raise

    def data(self, number):
        return random.Random(number).randbytes(int(self.quota / _PAYLOADS_PER_QUOTA))

    async def one_run(self):
        """False if its start is refused for want of space."""
        number = next(self._numbers)
        for _ in range(_TRIES):
            with contextlib.suppress(_NoSpace):
                handle = await start(self._client, w.fan_out, self.data(number), 1, id=f"soak-{number}")
                break
            # Old revisions may be all that is in the way.
            await asyncio.sleep(0.25)
        else:
            self.refusals += 1
            return False
        # With a short retention, a slow reader may come too late.
        with contextlib.suppress(perdure.NotFound):
            assert await handle.result() == self.data(number)[::-1]
        self.finished.append(number)
        return True

    async def keep_up(self, enough):
        async def work():
            while not enough():
                await self.one_run()

        async def watch():
            while not enough():
                await asyncio.to_thread(self._look)
                await asyncio.sleep(0.2)

        await asyncio.gather(watch(), *(work() for _ in range(_AT_ONCE)))

    def has_written(self, quotas):
        return self._written >= quotas * self.quota

    async def report(self):
        """Checks that it ends healthy, and that etcd never ran out."""
        await eventually(self.one_run, 120)
        self._look()
        assert self._etcd._is_ready()
        assert "space exceeded" not in self._etcd.output() + self._server.output()
        return {
            "runs": len(self.finished),
            "refused starts": self.refusals,
            "MiB written": round(self._written / MIB),
            "MiB in the file at most": round(self._largest_file / MIB),
        }

    def _look(self):
        self._written = self._etcd.metric("etcd_debugging_mvcc_total_put_size_in_bytes")
        self._largest_file = max(self._largest_file, self._etcd.metric("etcd_mvcc_db_total_size_in_bytes"))


@contextlib.asynccontextmanager
async def _loaded(etcd, directory):
    with Server(directory, "--etcd", etcd.url) as server:
        async with await perdure.Client.connect(server.address) as client, worker_for(client):
            yield client, _Load(etcd, server, client.connection.endpoint)


async def with_short_retention(etcd, directory, quotas=10):
    async with _loaded(etcd, directory) as (client, load):
        await client.set_policy("brief", {"retention": {"any": "1s"}})
        bystander = await start(client, w.collect, 1)
        await load.keep_up(lambda: load.has_written(quotas))
        await until_counted(client, "", 1)
        await client.set_policy("brief", None)
        await bystander.signal(w.message, "still here")
        assert await bystander.result() == ["still here"]
        return await load.report()


async def with_long_retention(etcd, directory):
    async with _loaded(etcd, directory) as (client, load):
        bystanders = [await start(client, w.collect, 1) for _ in range(5)]
        await load.keep_up(lambda: load.refusals)

        for handle in bystanders:
            await handle.signal(w.message, "finish")
            assert await handle.result() == ["finish"]
        for number in load.finished:
            assert await client.handle(f"soak-{number}").result() == load.data(number)[::-1]
        await until_counted(client, "CloseTime IS NOT NULL", len(load.finished) + len(bystanders))

        purged = await client.matching("WorkflowType = 'fan_out'").purge()
        assert purged.done == len(load.finished)
        return await load.report()
