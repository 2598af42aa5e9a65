"""What a host knows of a workflow id and its runs, beyond their state."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure_cluster.store.interface import Write
from perdure_controller.machine.receipts import ReceiptCache
from perdure_controller.machine.state import Run
from perdure_controller.storage.layout import RunKeys, RunName, WorkflowKeys
from perdure_controller.storage.signatures import CorruptHistory, SignatureChain
from perdure_protocol.errors import Unavailable
from perdure_protocol.proto.records_pb2 import CurrentExecution

Condition = Callable[["CachedRun"], object]


class RecentRecord(NamedTuple):
    """Kept as bytes, which take far less memory than messages."""

    first: int
    body: bytes


@dataclass(slots=True, eq=False)
class WorkflowEntry:
    """All runs of one id change together, in order: the id is the unit of commit."""

    namespace: str
    id: str
    shard: int
    keys: WorkflowKeys
    # None until it has been read.
    current_execution: CurrentExecution | None = None
    current_execution_changed: bool = False
    receipts: ReceiptCache = field(default_factory=ReceiptCache)
    runs: dict[str, "CachedRun"] = field(default_factory=dict)
    loads: dict[str, "asyncio.Task[bool | Unavailable]"] = field(default_factory=dict)
    # The runs that the next commit will write, and the callers who wait for it.
    changed: dict["CachedRun", None] = field(default_factory=dict)
    durability_waiters: list["asyncio.Future[None]"] = field(default_factory=list)
    # Callers who wait for a run, in memory or not, to meet a condition.
    waiters: dict["asyncio.Future[bool]", tuple[str, Condition]] = field(default_factory=dict)
    # Its keys under concurrency limits as of the last seal, and the gates where that seal changed them.
    permit_keys: tuple[bytes, ...] = ()
    changed_limit_keys: list[bytes] = field(default_factory=list)
    # Reads and commits under way.
    users: int = 0
    committing: bool = False
    # Once set, this copy is no longer the truth.
    dropped: Unavailable | None = None


@dataclass(slots=True, eq=False)
class CachedRun:
    """A run in memory."""

    workflow: WorkflowEntry
    run: Run
    keys: RunKeys
    chain: SignatureChain
    # Events before this id are durable, and may be shown.
    durable_event_id: int = 1
    # Its keys in the active, due, backlog and closed indexes, as of the last seal.
    indexed: tuple[bytes, ...] = ()
    # It is out of the active index, so a takeover does not load it.
    passivated: bool = False
    # The transition after which its index entries were too many to write.
    cannot_passivate_at: int = 0
    # Its removal has been asked for, and then sealed. It must stay in memory until that is durable.
    purged: bool = False
    erased: bool = False
    # Either of these makes it read-only.
    archived: bool = False
    corruption: CorruptHistory | None = None
    # Writes that leave its state as it is, for the next commit.
    rewrites: list[Write] = field(default_factory=list)
    has_state_blobs: bool = False
    stale_state_blobs: bool = False
    summary_stale: bool = False
    summary_wanted: bool = False
    snapshot_version: int = 0
    bytes_since_snapshot: int = 0
    # Its size as last added to its account of usage.
    counted_bytes: int = 0
    # Its latest records with events, in order, so that tasks are built with no read.
    recent: list[RecentRecord] = field(default_factory=list)
    recent_bytes: int = 0
    # A reader has more pages of its history to come, for which it should not be loaded again.
    being_paged: bool = False
    alarm: int = 0
    # The outbox entries being sent, by their target, and the event id before which all have been picked up.
    sending: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    outbox_read_to: int = 0
    used_at: float = 0

    def mark_corrupt(self, corruption: CorruptHistory) -> None:
        # A purge takes what is in the archive first, and a fault would keep it from finishing.
        if not self.run.progress.HasField("purge"):
            self.corruption = corruption

    @property
    def name(self) -> RunName:
        return RunName(self.run.namespace, self.run.workflow_id, self.run.run_id)

    @property
    def closed_durably(self) -> bool:
        return self.run.close is not None and self.run.close.event_id < self.durable_event_id

    @property
    def is_current_copy(self) -> bool:
        return self.workflow.dropped is None and self.workflow.runs.get(self.run.run_id) is self
