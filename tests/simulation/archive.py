"""Object storage across the network. A request that fails may still be carried out."""

from functools import partial

from perdure_protocol.errors import Unavailable
from tests.simulation.store import RemoteStore


class RemoteArchive:
    def __init__(self, objects, server, machine):
        self._objects = objects
        self._simulator = server.simulator
        self._remote = RemoteStore(server, machine)

    async def put(self, name, content):
        await self._call(partial(self._write, name, content))

    async def get(self, name):
        return await self._call(partial(self._objects.get, name))

    async def names(self, folder):
        return await self._call(
            lambda: sorted(name for name in self._objects if name.startswith(folder.rstrip("/") + "/"))
        )

    async def delete(self, names):
        for name in names:
            await self._call(partial(self._write, name, None))

    async def delete_unfinished(self, folder):
        """A write is whole or absent here, as in a bucket."""

    def _write(self, name, content):
        self._simulator.note("archive", name, "deleted" if content is None else len(content))
        if content is None:
            self._objects.pop(name, None)
        else:
            self._objects[name] = content

    async def _call(self, operation):
        try:
            return await self._remote.call(operation)
        except Unavailable:
            raise Unavailable("The archive failed") from None
