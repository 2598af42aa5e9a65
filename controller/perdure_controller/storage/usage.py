"""Estimates of the bytes that each large workflow uses in the store, summed over all hosts."""

import hashlib
import heapq
import re
from typing import NamedTuple

from google.protobuf.wrappers_pb2 import Int64Value

from perdure_cluster.keys import ROOT
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Store
from perdure_controller.machine.state import Run

# What a run and each of its events cost beside their own bytes: keys, index entries and a summary.
_RUN_OVERHEAD_BYTES = 2000
_EVENT_OVERHEAD_BYTES = 100
_MAX_LOCAL_ACCOUNTS = 4096
# Keeps the shared counts from being written at every small change.
_SHARED_STEPS = 8

_SCHEDULED_TIME = re.compile(r"-\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$")


class Account(NamedTuple):
    """All runs of one workflow id and of its descendants. The workflows that one schedule starts share one."""

    namespace: str
    workflow_id: str

    @classmethod
    def named(cls, namespace: str, root_workflow_id: str) -> "Account":
        if root_workflow_id.endswith("Z"):
            root_workflow_id = _SCHEDULED_TIME.sub("", root_workflow_id)
        return cls(namespace, root_workflow_id)

    @classmethod
    def of(cls, run: Run) -> "Account":
        return cls.named(run.namespace, run.options.root_workflow_execution.workflow_id or run.workflow_id)

    @property
    def digest(self) -> str:
        """The key of the shared count. Hashed, so that the id of a purged workflow is not left in the store."""
        return hashlib.sha256(f"{self.namespace}\0{self.workflow_id}".encode()).hexdigest()[:32]


def stored_bytes(run: Run) -> int:
    return _RUN_OVERHEAD_BYTES + run.history_bytes + run.next_event_id * _EVENT_OVERHEAD_BYTES


class UsageTracker:
    """Each host counts what it writes and deletes. Large counts are added up in the store, and so outlast the host.

    The counts only decide which runs are held back, so their writes are neither fenced nor retried.
    """

    def __init__(self, store: Store) -> None:
        self.shared = DocumentStore(store, ROOT + b"usage/", Int64Value)
        self._local: dict[Account, int] = {}

    def add(self, account: Account, size: int) -> None:
        self._local[account] = self._local.get(account, 0) + size

    def of(self, account: Account) -> int:
        shared = self.shared.cached(account.digest)
        return self._local.get(account, 0) + (shared.value if shared else 0)

    async def share(self, min_bytes: int) -> None:
        """Only accounts of at least `min_bytes` are kept in the store, which bounds their number."""
        for account, size in list(self._local.items()):
            is_small = 0 < size < min_bytes // _SHARED_STEPS
            if is_small:
                continue
            if size >= min_bytes or self.shared.cached(account.digest):
                await self._share(account, size, min_bytes)
            elif size <= 0:
                self._subtract(account, size)
        if len(self._local) > _MAX_LOCAL_ACCOUNTS:
            largest = heapq.nlargest(_MAX_LOCAL_ACCOUNTS // 4, self._local.items(), key=lambda entry: entry[1])
            self._local = dict(largest)

    async def _share(self, account: Account, size: int, min_bytes: int) -> None:
        may_be_written = False

        def add(count: Int64Value | None) -> Int64Value | None:
            nonlocal may_be_written
            may_be_written = True
            total = size + (count.value if count else 0)
            return Int64Value(value=total) if total >= min_bytes else None

        try:
            await self.shared.update(account.digest, change=add)
        finally:
            if may_be_written:
                self._subtract(account, size)

    def _subtract(self, account: Account, size: int) -> None:
        self.add(account, -size)
        if not self._local[account]:
            del self._local[account]
