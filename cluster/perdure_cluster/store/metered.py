"""A wrapper around a store that records Prometheus metrics of its calls."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence

from prometheus_client import Histogram
from prometheus_client.core import Metric

from perdure_cluster.store.interface import Change, Guard, Lease, Page, Range, Store, Write
from perdure_protocol.errors import CallError
from perdure_protocol.util.metrics import metric_family, single_metric

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)


class MeteredStore:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._commits = Histogram(
            "perdure_store_commit_seconds", "How long a transaction that writes takes.", buckets=_BUCKETS, registry=None
        )
        self._writes = self._reads = 0
        self._failures = Counter[tuple[str, ...]]()

    async def commit(self, writes: Sequence[Write], guards: Sequence[Guard] = ()) -> int:
        began = time.perf_counter()
        try:
            return await self._store.commit(writes, guards)
        except CallError as error:
            self._failures["commit", type(error).__name__] += 1
            raise
        finally:
            if writes:
                self._writes += len(writes)
                self._commits.observe(time.perf_counter() - began)

    async def read(self, ranges: Sequence[Range]) -> list[Page]:
        self._reads += 1
        try:
            return await self._store.read(ranges)
        except CallError as error:
            self._failures["read", type(error).__name__] += 1
            raise

    async def lease(self, seconds: int) -> Lease:
        return await self._store.lease(seconds)

    def watch(self, prefix: bytes, after_revision: int) -> AsyncIterator[list[Change]]:
        return self._store.watch(prefix, after_revision)

    async def close(self) -> None:
        await self._store.close()

    def collect(self) -> Iterator[Metric]:
        yield from self._commits.collect()
        yield single_metric("store_writes_total", "Puts and deletes sent to the store.", self._writes)
        yield single_metric("store_reads_total", "Batches of reads sent to the store.", self._reads)
        yield metric_family("store_failures_total", "Calls that the store failed.", "operation error", self._failures)
