"""An engine in this process, which a test can restart, skip through time and look inside."""

import contextlib

from temporalio.api.enums.v1 import EventType

import perdure
from perdure.testing.time_skipping import SkippingClock
from perdure_cluster.keys import ROOT, encode_segment
from perdure_cluster.store.interface import prefix_range
from perdure_cluster.store.reader import read_pages
from perdure_protocol.tuning import DEFAULT_TUNING
from perdure_protocol.util.units import SECOND
from perdure_server.serve import serve
from perdure_server.settings import Settings
from tests.integration import workflows
from tests.support.processes import eventually

QUEUE = workflows.QUEUE


class SettableClock(SkippingClock):
    def set(self, when):
        """Backwards too, before anything has read it."""
        self._offset += when - self.now()


class EngineHarness:
    def __init__(self, directory):
        self.directory = directory
        self.clock = SettableClock()
        self.server = None
        # With False, the embedded store keeps finished runs as etcd alone does.
        self.embedded_database = True
        self._stack = contextlib.AsyncExitStack()
        workflows.performed.clear()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self, *, worker=True, tuning=DEFAULT_TUNING, **settings):
        """Stops what is running first. Returns a client of the default namespace."""
        await self.stop()
        where = {} if "etcd" in settings else {"data_dir": self.directory / "data"}
        where["embedded_database"] = self.embedded_database
        serving = serve(Settings(listen="127.0.0.1:0", **where, **settings), clock=self.clock, tuning=tuning)
        self.server = await self._stack.enter_async_context(serving)
        return await self.namespace("default", worker=worker)

    async def stop(self):
        await self._stack.aclose()

    def call(self, call, request):
        """As an Endpoint, so that clients and handles outlast a restart."""
        return self.server.frontend.call(call, request)

    async def namespace(self, name, *, worker=True):
        await self.server.host.namespaces.ensure(name)
        client = perdure.Client(self, name, patience=20)
        if worker:
            await self._stack.enter_async_context(worker_for(client))
        return client

    def skip(self, seconds):
        self.clock.skip_to(self.clock.now() + seconds * SECOND)

    @property
    def database(self):
        finished = self.server.history.finished
        return finished and finished.database

    async def keys(self, *containing):
        """The store's keys, and one under /database/ for each run that has moved, with its records."""
        # The store is read first, so that a run which moves meanwhile is not missed.
        found = await keys_in(self.server.store, *containing)
        query = "SELECT namespace, WorkflowId, RunId, records FROM runs WHERE records IS NOT NULL"
        for *names, records in await self.database.search(query, []) if self.database else ():
            key = b"/".join([b"/database", *(encode_segment(name.decode()) for name in names), b""])
            if all(text.encode() in key for text in containing):
                found[key] = records
        return found

    async def until_stored(self, containing):
        """A run that has just changed may be only in the commit log, whose keys do not name it."""
        await eventually(lambda: self.keys(containing), what=f"a key with {containing}")

    async def until_moved(self, *ids):
        """Until the database has runs whose ids begin with each of these, and the store has no key of them."""

        async def moved():
            found = [await self.keys(f"/default/{id}") for id in ids]
            return all(keys and all(key.startswith(b"/database/") for key in keys) for keys in found)

        await eventually(moved, what=f"{ids} to move")

    async def until_gone(self, containing):
        """Also waits for the commit log to be empty, since a run that is only there has yet to get its keys."""

        async def gone():
            return not await self.keys("/logs/") and not await self.keys(containing)

        await eventually(gone, what=f"the keys with {containing} to go")

    async def until_packed(self, id):
        async def packed():
            return [value[:1] for value in (await self.keys(f"/{id}/", "/events/")).values()] == [b"\x03"]

        self.skip(60)
        await eventually(packed, what=f"{id} to be packed")


async def keys_in(store, *containing):
    """The keys that contain all these texts, with their values, in order."""
    return {
        item.key: item.value
        async for page in read_pages(store, prefix_range(ROOT))
        for item in page.items
        if all(text.encode() in item.key for text in containing)
    }


def worker_for(client, **options):
    served = {"workflows": workflows.WORKFLOWS, "activities": workflows.ACTIVITIES}
    return perdure.Worker(client, task_queue=QUEUE, grace=0, replay_gate=False, stuck_after=None, **served | options)


def start(client, workflow, *args, **options):
    return client.start(workflow, *args, task_queue=QUEUE, **options)


async def finished(client, workflow, *args, **options):
    handle = await start(client, workflow, *args, **options)
    with contextlib.suppress(perdure.WorkflowFailed):
        await handle.result()
    return handle


async def until(handle, holds):
    """The workflow's description, once `holds` is true of it."""

    async def look():
        with contextlib.suppress(perdure.NotFound):
            description = await handle.describe()
            return description if holds(description) else None

    return await eventually(look, what=f"{handle.id} to change")


async def until_counted(client, filter, count):
    async def counted():
        return await client.count(filter) == count

    await eventually(counted, what=f"{count} runs with {filter}")


async def events_of(handle, kind):
    wanted = EventType.Value(f"EVENT_TYPE_{kind}")
    return [event for event in (await handle.history()).events if event.event_type == wanted]


async def until_events(handle, kind, count=1):
    async def written():
        return len(await events_of(handle, kind)) >= count

    await eventually(written, what=f"{count} of {kind} in {handle.id}")
