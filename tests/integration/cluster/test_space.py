import asyncio
import contextlib
import re

import grpc
import pytest
from aetcd import rpc

from perdure_cluster.store.etcd import EtcdStore
from perdure_cluster.store.etcd.connection import Login
from perdure_cluster.store.etcd.quota_monitor import QuotaMonitor
from perdure_cluster.store.interface import Delete, Put, StoreFull
from perdure_protocol.limits import MIB
from perdure_protocol.util.background import retry_forever
from tests.support.etcd import Etcd, etcd_cluster
from tests.support.hosts import value_of
from tests.support.processes import eventually

QUOTA = 16 * MIB
VALUE = bytes(MIB // 8)


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path, f"--quota-backend-bytes={QUOTA}", fsync=False) as etcd:
        yield etcd


async def test_the_quota_is_read_from_etcd(etcd_store, spawn):
    space = QuotaMonitor(etcd_store)
    spawn(space.run())
    await eventually(lambda: space.quota_bytes == QUOTA and 0 < space.used_bytes <= space.file_bytes)


async def test_new_work_is_refused_near_the_quota_until_there_is_room(etcd_store, spawn):
    space = QuotaMonitor(etcd_store, QUOTA)
    for number in range(92):
        await etcd_store.commit([Put(b"data/%d" % number, VALUE)])
    spawn(space.run())
    await eventually(lambda: space.refusing)

    assert re.match(r"etcd is nearly full \(1\d of 14 MiB\)", space.explain(space.used(), "so"))

    await etcd_store.commit([Put(b"kept", b"v"), Delete(b"data/", b"data0")])
    await eventually(lambda: not space.refusing and space.file_bytes < QUOTA / 4)
    assert await value_of(etcd_store, b"kept") == b"v"


async def test_the_alarm_is_cleared_once_there_is_room(etcd_store, spawn):
    await etcd_store.commit([Put(b"kept", b"v")])
    with pytest.raises(StoreFull):
        for _ in range(10_000):
            await etcd_store.commit([Put(b"rewritten", VALUE)])
    spawn(QuotaMonitor(etcd_store).run())

    await retry_forever(lambda: etcd_store.commit([Put(b"later", b"v")]), max_pause=0.1)
    assert await value_of(etcd_store, b"kept") == b"v"


async def test_an_etcd_that_cannot_be_reached_is_named_in_the_log(etcd, etcd_store, spawn, caplog):
    etcd.kill()
    spawn(QuotaMonitor(etcd_store, QUOTA).run())
    await eventually(lambda: f"Cannot reach etcd: etcd at 127.0.0.1:{etcd.port}" in caplog.text)


async def test_a_user_who_may_not_defragment_is_told_so(tmp_path, stack, spawn, caplog):
    etcd = stack.enter_context(Etcd(tmp_path, "--bcrypt-cost=4", fsync=False))
    with grpc.insecure_channel(f"127.0.0.1:{etcd.port}") as channel:
        auth = rpc.AuthStub(channel)
        for name in ("root", "plain"):
            auth.UserAdd(rpc.AuthUserAddRequest(name=name, password="sesame", options={}))
            auth.RoleAdd(rpc.AuthRoleAddRequest(name=name))
            auth.UserGrantRole(rpc.AuthUserGrantRoleRequest(user=name, role=name))
        everything = {"permType": "READWRITE", "key": b"/", "range_end": b"0"}
        auth.RoleGrantPermission(rpc.AuthRoleGrantPermissionRequest(name="plain", perm=everything))
        auth.AuthEnable(rpc.AuthEnableRequest())
    (tmp_path / "password").write_text("sesame")
    store = EtcdStore([etcd.url], login=Login("plain", tmp_path / "password"))
    stack.push_async_callback(store.close)

    spawn(QuotaMonitor(store, quota_bytes=1000).run())

    await eventually(lambda: re.search(r"Cannot \w+ etcd: .*permission denied", caplog.text))


async def test_two_hosts_defragment_one_member_at_a_time_and_never_the_leader(tmp_path, spawn):
    calls, busy = [], []

    class Watched(EtcdStore):
        async def call_member(self, address, method, request, seconds):
            if method != "defragment":
                return await super().call_member(address, method, request, seconds)
            busy.append(address)
            calls.append((list(busy), by_address[address].is_leader()))
            try:
                return await super().call_member(address, method, request, seconds)
            finally:
                busy.remove(address)

    with etcd_cluster(tmp_path) as members:
        by_address = {member.url.removeprefix("http://"): member for member in members}
        async with contextlib.AsyncExitStack() as stack:
            stores = [Watched([member.url for member in members]) for _ in range(2)]
            for store in stores:
                stack.push_async_callback(store.close)
            for _ in range(12):
                await retry_forever(lambda: stores[0].commit([Put(b"rewritten", bytes(MIB))]))
            spaces = [QuotaMonitor(store, QUOTA) for store in stores]
            tasks = [spawn(space.run()) for space in spaces]
            # A round is broken off, and begun again, if a member is slow to answer.
            await eventually(lambda: len({at_once[0] for at_once, _ in calls}) == 3 and not busy)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    assert all(len(at_once) == 1 for at_once, _ in calls)
    assert not any(is_leader for _, is_leader in calls)
