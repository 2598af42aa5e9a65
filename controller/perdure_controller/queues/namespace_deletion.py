"""Empties each namespace that is marked as being deleted, and then frees its name.

The host that owns the shard of the namespace's name does it. The mark is the only state: each pass looks for what is
left, so the shard's next owner simply goes on.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from functools import partial

from perdure_cluster.keys import SUMMARIES, decode_segment, encode_segment, shard_prefix
from perdure_cluster.registry.namespaces import Namespace, NamespaceRegistry
from perdure_cluster.registry.schedules import listing_key
from perdure_cluster.store.interface import prefix_range
from perdure_controller.shard.runs import Runs
from perdure_controller.storage.layout import ACTIVE, IDS, PACKED, namespace_folder
from perdure_controller.storage.reader import RunReader
from perdure_protocol import calls
from perdure_protocol.endpoint import Routes
from perdure_protocol.errors import RETRYABLE, CallError, Unavailable
from perdure_protocol.proto.namespace_pb2 import ListCachedWorkflowsRequest, RemoveFromNamespaceRequest
from perdure_protocol.util.background import Background, run_forever

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
# For a call that a Frontend let through just before it saw the mark.
_SETTLING_SECONDS = 1
_CONCURRENCY = 64
_ROWS_PER_READ = 1000
_OBJECTS_PER_CHECK = 20
_MOVED_IDS = "SELECT WorkflowId, StartTime FROM runs WHERE namespace = ? AND StartTime > ? ORDER BY StartTime LIMIT ?"


class NamespaceDeletion:
    def __init__(
        self, runs: Runs, store: RunReader, namespaces: NamespaceRegistry, routes: Routes, background: Background
    ) -> None:
        self._runs = runs
        self._store = store
        self._namespaces = namespaces
        self._routes = routes
        self._background = background
        self._under_way: set[str] = set()

    async def run(self) -> None:
        await run_forever(self._tick, _TICK_SECONDS)

    async def _tick(self) -> None:
        for namespace in self._namespaces.being_deleted:
            if namespace.id not in self._under_way and self._runs.cache.owns(self._shard_of(namespace)):
                self._under_way.add(namespace.id)
                self._background.spawn(self._try_to_finish(namespace))

    def _shard_of(self, namespace: Namespace) -> int:
        return self._runs.tuning.shard_of(namespace.name, "")

    async def _try_to_finish(self, namespace: Namespace) -> None:
        try:
            if await self._sweep(namespace):
                return
            await asyncio.sleep(_SETTLING_SECONDS)
            if await self._sweep(namespace):
                return
            await self._empty_archive(namespace)
            await self._namespaces.finish_deletion(namespace, [PACKED])
            log.info("The namespace %r has been deleted.", namespace.name)
        except RETRYABLE as error:
            log.debug("The deletion of namespace %r will be tried again: %s", namespace.name, error)
        finally:
            self._under_way.remove(namespace.id)

    async def _sweep(self, namespace: Namespace) -> bool:
        """Removes what it finds, and returns whether it found anything.

        It looks in the order in which runs move, from memory to the store to the database, so none can slip past it.
        """
        found, segment = False, encode_segment(namespace.name) + b"/"
        async for ids in self._ids_under(listing_key(namespace.name)):
            found |= await self._remove(namespace, "schedule_id", ids)
        found |= await self._remove(namespace, "workflow_id", await self._cached_ids(namespace))
        # A run has no summary for its first moments in the store.
        shards = map(shard_prefix, range(self._runs.tuning.shards))
        prefixes = [shard + index + segment for shard in shards for index in (IDS, ACTIVE)]
        pages = await asyncio.gather(*(self._store.reader.read(prefix_range(each, 1)) for each in prefixes))
        in_use = [prefix for prefix, (page,) in zip(prefixes, pages, strict=True) if page.items]
        for prefix in (SUMMARIES + segment, *in_use):
            async for ids in self._ids_under(prefix):
                found |= await self._remove(namespace, "workflow_id", ids)
        async for ids in self._ids_in_database(namespace):
            found |= await self._remove(namespace, "workflow_id", ids)
        return found or bool(in_use)

    async def _cached_ids(self, namespace: Namespace) -> list[str]:
        """A run that has only just started is in its host's memory and commit log, and under no key of its own."""
        request = ListCachedWorkflowsRequest(namespace=namespace.name, namespace_id=namespace.id)
        hosts = self._routes.history_hosts()
        replies = await asyncio.gather(*(host.call(calls.LIST_CACHED_WORKFLOWS, request) for host in hosts))
        if len({shard for reply in replies for shard in reply.owned_shards}) < self._runs.tuning.shards:
            raise Unavailable("A shard has no owner, so a commit log may hold runs that no host has read yet.")
        return [id for reply in replies for id in reply.workflow_ids]

    async def _ids_under(self, prefix: bytes) -> AsyncIterator[list[str]]:
        async for items in self._store.reader.scan(prefix_range(prefix)):
            yield [decode_segment(item.key.removeprefix(prefix).partition(b"/")[0]) for item in items]

    async def _ids_in_database(self, namespace: Namespace) -> AsyncIterator[list[str]]:
        """Rows that share their start time with the end of a page are left for the next pass."""
        finished, after = self._store.finished, -(2**63)
        while finished and (
            rows := await finished.database.read(_MOVED_IDS, namespace.name.encode(), after, _ROWS_PER_READ)
        ):
            yield [id.decode() for id, _ in rows]
            after = rows[-1][1]

    async def _remove(self, namespace: Namespace, field: str, ids: Iterable[str]) -> bool:
        """Returns whether there were any. One that cannot be removed now does not hold up the others."""
        distinct = dict.fromkeys(ids)
        remaining = iter(distinct)

        async def remove_remaining() -> None:
            for id in remaining:
                request = RemoveFromNamespaceRequest(namespace=namespace.name, namespace_id=namespace.id)
                setattr(request, field, id)
                try:
                    await self._routes.history(namespace.name, id).call(calls.REMOVE_FROM_NAMESPACE, request)
                except CallError as error:
                    level = logging.DEBUG if isinstance(error, RETRYABLE) else logging.WARNING
                    log.log(level, "Could not yet remove %r from namespace %r: %s", id, namespace.name, error)

        await asyncio.gather(*(remove_remaining() for _ in range(min(len(distinct), _CONCURRENCY))))
        return bool(distinct)

    async def _empty_archive(self, namespace: Namespace) -> None:
        """Objects go by the namespace's name, which the shard's next owner may free at any time.

        What was found before a check that passes belongs to this namespace, and not to a later one of its name.
        """
        check = partial(self._namespaces.check_deleting, namespace.name, namespace.id)
        if segments := self._store.segments:
            await segments.remove_namespace(namespace.name, self._runs.clock.now(), check)
        if archive := self._store.archive:
            folder = namespace_folder(namespace.name)
            names = await archive.names(folder)
            for first in range(0, len(names), _OBJECTS_PER_CHECK):
                await check()
                await archive.delete(names[first : first + _OBJECTS_PER_CHECK])
            await check()
            await archive.delete_unfinished(folder)
