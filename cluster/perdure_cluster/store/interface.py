"""The interface that every store implements: guarded batches, range reads, leases and watches."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple, Protocol

from perdure_protocol.errors import Aborted, InvalidArgument, ResourceExhausted, Unavailable

# etcd's default limits, less room for framing. Every store enforces them, so that a test on one store holds for all.
BATCH_OPERATIONS = 128
BATCH_BYTES = 1_400_000


class Put(NamedTuple):
    key: bytes
    value: bytes
    lease: int = 0


class Delete(NamedTuple):
    """Deletes one key, or the range [key, end). The range must not include a key that the same batch puts."""

    key: bytes
    end: bytes = b""


Write = Put | Delete


class Guard(NamedTuple):
    """A condition: the key was last written at this revision. Revision 0 means that the key is absent."""

    key: bytes
    revision: int


class Range(NamedTuple):
    """One key, or the range [key, end) in key order. A limit of 0 means no limit."""

    key: bytes
    end: bytes = b""
    limit: int = 0


class Item(NamedTuple):
    key: bytes
    value: bytes
    revision: int


class Page(NamedTuple):
    items: list[Item]
    # How many keys the range holds, whatever the limit.
    total: int
    # The store's revision at the read.
    revision: int


class Change(NamedTuple):
    key: bytes
    # None for a deletion.
    value: bytes | None
    revision: int


class GuardFailed(Aborted):
    """Nothing was written: a guard did not hold, or a put named a lease that is gone."""


class StoreUnavailable(Unavailable):
    """The store did not answer. A batch may have been applied, or may still be."""


class StoreFull(ResourceExhausted):
    """The store is out of space. etcd may have applied the batch that filled it, but will not do so later."""


class Compacted(Aborted):
    """The revisions that a watch asked for have been compacted. List the keys again."""


class Lease(Protocol):
    """Renewed for as long as the event loop makes progress. Keys attached to a lease are deleted when it ends."""

    id: int

    async def expired(self) -> None:
        """Returns once the lease is known to be gone."""

    async def revoke(self) -> None: ...


class Store(Protocol):
    async def commit(self, writes: Sequence[Write], guards: Sequence[Guard] = ()) -> int:
        """Applies all or nothing, durably, and returns the revision. With no writes it only checks the guards."""

    async def read(self, ranges: Sequence[Range]) -> list[Page]:
        """Reads up to BATCH_OPERATIONS ranges at one revision, no older than any acknowledged commit."""

    async def lease(self, seconds: int) -> Lease: ...

    def watch(self, prefix: bytes, after_revision: int) -> AsyncIterator[list[Change]]:
        """Yields changes in order until it raises Compacted or StoreUnavailable."""

    async def close(self) -> None: ...


def prefix_end(prefix: bytes) -> bytes:
    """The smallest key that sorts after every key with this prefix."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])


def prefix_range(prefix: bytes, limit: int = 0) -> Range:
    return Range(prefix, prefix_end(prefix), limit)


def check_size(writes: Sequence[Write], guards: Sequence[Guard]) -> int:
    """Refuses a batch that is over the limits, and returns its size in bytes."""
    operations = max(len(writes), len(guards))
    if operations > BATCH_OPERATIONS:
        raise InvalidArgument(f"A batch has {operations} operations; the limit is {BATCH_OPERATIONS}.")
    size = sum([len(write[0]) + len(write[1]) for write in writes])
    if size > BATCH_BYTES:
        raise InvalidArgument(f"A batch has {size} bytes; the limit is {BATCH_BYTES}.")
    return size
