"""Stores batch jobs. A purge must work when the store is full, so its job then lives in this Frontend's memory."""

from collections.abc import Callable, Sequence

from perdure_cluster.keys import ROOT
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Store, StoreFull, Write
from perdure_protocol.conversions import convert
from perdure_protocol.proto.batch_pb2 import BatchJob


class JobStore(DocumentStore[BatchJob]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, ROOT + b"batches/", BatchJob)
        self.in_memory: dict[tuple[str, ...], BatchJob] = {}

    async def get(self, *names: str) -> BatchJob | None:
        stored = None if names in self.in_memory else await super().get(*names)
        return self.in_memory.get(names, stored)

    def cached_all(self) -> list[BatchJob]:
        return [*super().cached_all(), *self.in_memory.values()]

    async def update(
        self, *names: str, change: Callable[[BatchJob | None], BatchJob | None], also: Sequence[Write] = ()
    ) -> BatchJob | None:
        if names in self.in_memory:
            job = change(convert(self.in_memory[names], BatchJob))
        else:
            try:
                return await super().update(*names, change=change, also=also)
            except StoreFull:
                job = change(await self.get(*names))
                if job is None or not job.HasField("purge"):
                    raise
                self.in_memory[names] = convert(job, BatchJob)
                # Delete the stored copy, or another Frontend would resume it, even after the purge has been stopped.
                await super().update(*names, change=lambda _: None)
                return job
        if job is None:
            del self.in_memory[names]
        else:
            self.in_memory[names] = convert(job, BatchJob)
        return job
