"""The Store interface on etcd's gRPC API, with failover between members."""

import asyncio
import contextlib
import copy
import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import grpc
from aetcd import rpc

from perdure_cluster.keys import ROOT
from perdure_cluster.store.etcd.connection import (
    CHANNEL_OPTIONS,
    REQUIRE_LEADER,
    Login,
    is_auth_error,
    parse_endpoint,
    translate_error,
)
from perdure_cluster.store.etcd.lease import EtcdLease
from perdure_cluster.store.interface import (
    Change,
    Compacted,
    Guard,
    GuardFailed,
    Item,
    Lease,
    Page,
    Put,
    Range,
    StoreFull,
    StoreUnavailable,
    Write,
    check_size,
    prefix_end,
)
from perdure_protocol.credentials import Dialer, Tls, read_secret
from perdure_protocol.errors import InvalidArgument

# A proposal that an election drops gets no answer, so this is also how long such a commit stalls its host.
CALL_SECONDS = 4.0


class _Member:
    def __init__(self, address: str, dialer: Dialer) -> None:
        self.address = address
        self.channel = dialer.channel(address)
        kv, leases, admin = rpc.KVStub(self.channel), rpc.LeaseStub(self.channel), rpc.MaintenanceStub(self.channel)
        self.methods = {"txn": kv.Txn, "compact": kv.Compact, "grant": leases.LeaseGrant, "revoke": leases.LeaseRevoke}
        self.methods |= {"status": admin.Status, "defragment": admin.Defragment, "alarm": admin.Alarm}
        self.methods["move_leader"] = admin.MoveLeader
        self.watch = rpc.WatchStub(self.channel).Watch
        self.authenticate = rpc.AuthStub(self.channel).Authenticate


class EtcdStore:
    def __init__(self, endpoints: Sequence[str], tls: Tls | None = None, login: Login | None = None) -> None:
        self.addresses = addresses = [parse_endpoint(url, tls) for url in endpoints]
        self.tls = tls
        if not addresses:
            raise InvalidArgument("No etcd endpoint was given.")
        self._dialer = Dialer(tls, CHANNEL_OPTIONS)
        # Calls go to the first member. A member that fails is moved to the back.
        self._members = deque(_Member(address, self._dialer) for address in addresses)
        # Members whose channels use old certificates. They stay open for the calls that are still in flight.
        self._replaced: list[_Member] = []
        self._login = login
        self._logging_in = asyncio.Lock()
        self._metadata = REQUIRE_LEADER
        self._leases: weakref.WeakSet[EtcdLease] = weakref.WeakSet()
        self._closed = False
        self.written_bytes = 0
        self.refusals_for_space = 0

    async def commit(self, writes: Sequence[Write], guards: Sequence[Guard] = ()) -> int:
        self.written_bytes += check_size(writes, guards)
        request = rpc.TxnRequest()
        for key, revision in guards:
            request.compare.add(key=key, target=rpc.Compare.MOD, mod_revision=revision)
        add = request.success.add
        for write in writes:
            if isinstance(write, Put):
                put = add().request_put
                put.key, put.value, put.lease = write
            else:
                delete = add().request_delete_range
                delete.key, delete.range_end = write
        if writes:
            response = await self.call("txn", request)
        else:
            # A member answers an empty transaction from its own copy, which may be stale. A read goes to the leader.
            add().request_range.key = ROOT
            response = await self._call_any("txn", request)
        if not response.succeeded:
            raise GuardFailed("A guarded key has changed.")
        return int(response.header.revision)

    async def read(self, ranges: Sequence[Range]) -> list[Page]:
        request = rpc.TxnRequest()
        add = request.success.add
        for each in ranges:
            wanted = add().request_range
            wanted.key, wanted.range_end, wanted.limit = each
        response = await self._call_any("txn", request)
        revision = response.header.revision
        pages = []
        for answer in response.responses:
            found = answer.response_range
            total = found.count
            items = [Item(kv.key, kv.value, kv.mod_revision) for kv in found.kvs] if total else []
            pages.append(Page(items, total, revision))
        return pages

    async def lease(self, seconds: int) -> Lease:
        granted = await self._call_any("grant", rpc.LeaseGrantRequest(TTL=seconds))
        addresses = [member.address for member in self._members]
        lease = EtcdLease(granted.ID, seconds, addresses, copy.copy(self._dialer), lambda: self._metadata, self._revoke)
        self._leases.add(lease)
        return lease

    async def watch(self, prefix: bytes, after_revision: int) -> AsyncIterator[list[Change]]:
        member = self._members[0]
        # One revision early: older etcd lets a watch begin at its compacted revision, but leaves out its deletions.
        create = rpc.WatchCreateRequest(key=prefix, range_end=prefix_end(prefix), start_revision=max(after_revision, 1))
        with self._handling_errors(member), contextlib.ExitStack() as stack:
            # The watch stays open after the request stream ends.
            stream = member.watch(iter([rpc.WatchRequest(create_request=create)]), metadata=self._metadata)
            stack.callback(stream.cancel)
            async for response in stream:
                if response.compact_revision:
                    raise Compacted(f"etcd has no changes from before revision {response.compact_revision}.")
                if response.canceled:
                    break
                if changes := [_change(event) for event in response.events if event.kv.mod_revision > after_revision]:
                    yield changes
        raise StoreUnavailable(f"etcd at {member.address} ended a watch.")

    async def call(self, method: str, request: Any, seconds: float | None = None) -> Any:
        return await self._call_on(self._members[0], method, request, seconds or CALL_SECONDS)

    async def call_member(self, address: str, method: str, request: Any, seconds: float) -> Any:
        member = next(each for each in self._members if each.address == address)
        return await self._call_on(member, method, request, seconds)

    async def close(self) -> None:
        self._closed = True
        for lease in self._leases:
            lease.stop_renewing()
        await asyncio.gather(*(member.channel.close() for member in (*self._members, *self._replaced)))

    async def _revoke(self, lease: int) -> None:
        await self._call_any("revoke", rpc.LeaseRevokeRequest(ID=lease))

    async def _call_on(self, member: _Member, method: str, request: Any, seconds: float) -> Any:
        with self._handling_errors(member):
            if self._login and self._metadata is REQUIRE_LEADER:
                await self._log_in(member, self._login, REQUIRE_LEADER)
            metadata = self._metadata
            try:
                return await member.methods[method](request, timeout=seconds, metadata=metadata)
            except grpc.aio.AioRpcError as error:
                if not (self._login and is_auth_error(error)):
                    raise
        try:
            with self._handling_errors(member):
                await self._log_in(member, self._login, metadata)
        except InvalidArgument as error:
            # The password may be in rotation. InvalidArgument would make the caller give up on a valid request.
            raise StoreUnavailable(error.message) from None
        with self._handling_errors(member):
            return await member.methods[method](request, timeout=seconds, metadata=self._metadata)

    async def _log_in(self, member: _Member, login: Login, stale_metadata: object) -> None:
        async with self._logging_in:
            if self._metadata is stale_metadata:
                password = read_secret(login.password_file).decode().rstrip("\r\n")
                request = rpc.AuthenticateRequest(name=login.user, password=password)
                reply = await member.authenticate(request, timeout=CALL_SECONDS, metadata=REQUIRE_LEADER)
                self._metadata = (*REQUIRE_LEADER, ("token", reply.token))

    async def _call_any(self, method: str, request: Any) -> Any:
        """For a request that is safe to repeat: tries each member once."""
        for _ in range(len(self._members) - 1):
            with contextlib.suppress(StoreUnavailable):
                return await self.call(method, request)
        return await self.call(method, request)

    @contextlib.contextmanager
    def _handling_errors(self, member: _Member) -> Iterator[None]:
        if self._closed:
            raise StoreUnavailable("The store is closed.")
        try:
            yield
        except grpc.aio.AioRpcError as error:
            failure = translate_error(error, member.address)
            if isinstance(failure, StoreFull):
                self.refusals_for_space += 1
            if isinstance(failure, StoreUnavailable) and self._members[0] is member:
                self._members.rotate(-1)
                if self._dialer.reload():
                    self._replaced += self._members
                    self._members = deque(_Member(each.address, self._dialer) for each in self._members)
            raise failure from None
        except asyncio.CancelledError:
            # gRPC ends the calls of a closed channel as if their callers had been cancelled.
            task = asyncio.current_task()
            if self._closed and task and not task.cancelling():
                raise StoreUnavailable("The store is closed.") from None
            raise


def _change(event: Any) -> Change:
    kv = event.kv
    return Change(kv.key, None if event.type == rpc.Event.DELETE else kv.value, kv.mod_revision)
