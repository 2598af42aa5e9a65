"""etcd's maintenance calls. Compaction frees pages in a member's file, and only defragmentation makes it smaller."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aetcd import rpc

from perdure_cluster.keys import ROOT
from perdure_cluster.store.etcd.store import EtcdStore
from perdure_cluster.store.interface import Compacted, Guard, Put, StoreUnavailable

_DEFRAGMENTING = ROOT + b"space/defragmenting"
_COMPACTED = ROOT + b"space/compacted"

_STATUS_SECONDS = 1
_SLOW_CALL_SECONDS = 600
_LOCK_SECONDS = 10
_ELECTION_SECONDS = 10


async def member_statuses(store: EtcdStore) -> dict[str, rpc.StatusResponse]:
    """The status of each member that answers, by address. Raises StoreUnavailable if none does."""
    answers, failures = {}, []

    async def ask(address: str) -> None:
        try:
            answers[address] = await store.call_member(address, "status", rpc.StatusRequest(), _STATUS_SECONDS)
        except StoreUnavailable as error:
            failures.append(error.message)

    await asyncio.gather(*map(ask, store.addresses))
    if not answers:
        raise StoreUnavailable("; ".join(failures))
    return answers


async def compact(store: EtcdStore, revision: int) -> None:
    with contextlib.suppress(Compacted):
        await store.call("compact", rpc.CompactionRequest(revision=revision, physical=True), _SLOW_CALL_SECONDS)


async def count_freed_pages(store: EtcdStore) -> None:
    """Makes a dummy write, because etcd's size in use reflects a compaction only after a later write."""
    await store.commit([Put(_COMPACTED, b"")])


@contextlib.asynccontextmanager
async def defragment_lock(store: EtcdStore) -> AsyncIterator[None]:
    """Raises GuardFailed if another host holds the lock."""
    unlocked = [Guard(_DEFRAGMENTING, 0)]
    # Check first, to avoid granting a lease while another host holds the lock.
    await store.commit([], unlocked)
    lease = await store.lease(_LOCK_SECONDS)
    try:
        await store.commit([Put(_DEFRAGMENTING, b"", lease.id)], unlocked)
        yield
    finally:
        with contextlib.suppress(StoreUnavailable):
            await lease.revoke()


async def defragment(store: EtcdStore, *, keep_serving: bool) -> None:
    """Defragments one member at a time, since a member serves nothing meanwhile. The leader goes last."""
    members = await member_statuses(store)
    for address in sorted(members, key=lambda it: (_is_leader(members[it]), it)):
        # If one member is already down, blocking a second would lose the quorum.
        if keep_serving and len(await member_statuses(store)) < len(store.addresses):
            return
        if keep_serving and _is_leader(members[address]):
            await _move_leader(store, address)
        await store.call_member(address, "defragment", rpc.DefragmentRequest(), _SLOW_CALL_SECONDS)


async def clear_space_alarms(store: EtcdStore) -> None:
    for alarm in (await store.call("alarm", rpc.AlarmRequest(action=rpc.AlarmRequest.GET))).alarms:
        if alarm.alarm == rpc.NOSPACE:
            request = rpc.AlarmRequest(action=rpc.AlarmRequest.DEACTIVATE, memberID=alarm.memberID, alarm=rpc.NOSPACE)
            await store.call("alarm", request)


async def _move_leader(store: EtcdStore, address: str) -> None:
    """Moves leadership away, because a leader renews no leases while it is defragmented and they would expire."""
    others = await member_statuses(store)
    leader = others.pop(address, None)
    if leader and _is_leader(leader) and others:
        successor = max(others.values(), key=lambda member: member.raftAppliedIndex)
        request = rpc.MoveLeaderRequest(targetID=successor.header.member_id)
        await store.call_member(address, "move_leader", request, _ELECTION_SECONDS)


def _is_leader(member: rpc.StatusResponse) -> bool:
    return bool(member.leader == member.header.member_id)
