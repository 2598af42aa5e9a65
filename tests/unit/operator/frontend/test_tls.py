"""Between the roles, and to a real etcd."""

import asyncio
from datetime import UTC, datetime

import aiohttp
import grpc
import pytest
from aetcd import rpc
from temporalio.api.workflowservice import v1 as api

import perdure
from perdure_cluster.store.etcd import EtcdStore
from perdure_cluster.store.etcd.connection import Login
from perdure_cluster.store.interface import Put, Range, StoreUnavailable
from perdure_operator.certificates.authority import CertificateAuthority, Subject
from perdure_protocol import calls
from perdure_protocol.credentials import PEER_NAME, Credentials, Tls
from perdure_protocol.errors import InvalidArgument, Unavailable
from perdure_protocol.proto.roles_pb2 import ReportSessionsRequest
from perdure_protocol.stream.client import StreamEndpoint
from perdure_protocol.util.background import retry_forever
from perdure_server.serve import serve
from perdure_server.settings import BadSettings, Settings
from tests.support.etcd import Etcd
from tests.support.fake_kubernetes import greet, hello, new_authority, write_certificate
from tests.support.processes import eventually, free_port

PEER = Subject(PEER_NAME, (PEER_NAME,))


@pytest.mark.etcd
async def test_work_goes_on_while_every_certificate_and_its_authority_are_replaced(tmp_path, stack):
    def install(authority, generation):
        for name in ("etcd", "api"):
            write_certificate(tmp_path / name, authority, generation=generation)
        write_certificate(tmp_path / "peer", authority, PEER, generation)

    def start(role, **options):
        peer = tmp_path / "peer"
        return serve(Settings("127.0.0.1:0", etcd=(etcd.url,), roles=role, peer_tls=peer, etcd_tls=peer, **options))

    old = new_authority()
    both = old.renewed(datetime.now(UTC), rotate=True)
    install(old, 0)
    etcd = stack.enter_context(Etcd(tmp_path, fsync=False, tls=tmp_path / "etcd"))
    await stack.enter_async_context(start(("history", "matching")))
    front = await stack.enter_async_context(start(("frontend",), tls=tmp_path / "api"))
    endpoint = StreamEndpoint(front.address, credentials=Credentials(Tls(tmp_path / "api/ca.crt")))
    stack.push_async_callback(endpoint.close)
    client = perdure.Client(endpoint)
    before = await client.start(hello, "before", task_queue="q")

    install(both, 0)
    install(CertificateAuthority("test", both.generations[1:]), 0)
    # Connections outlive their certificates, so it takes new ones to show anything.
    await asyncio.to_thread(etcd.restart)
    await stack.enter_async_context(start(("history", "matching")))
    newcomer = StreamEndpoint(front.address, credentials=Credentials(Tls(tmp_path / "api/ca.crt")))
    stack.push_async_callback(newcomer.close)

    async with perdure.Worker(perdure.Client(newcomer), task_queue="q", workflows=[hello], activities=[greet], grace=0):
        assert await before.result() == "Hello, Hello, before"
        after = await asyncio.gather(*(client.execute(hello, str(each), task_queue="q") for each in range(20)))
    assert after == [f"Hello, Hello, {each}" for each in range(20)]


async def test_a_client_reconnects_to_a_server_with_a_new_authority(tmp_path, stack):
    folder = write_certificate(tmp_path / "api", new_authority())
    settings = Settings(f"127.0.0.1:{free_port()}", tls=folder)
    endpoint = StreamEndpoint(settings.listen, credentials=Credentials(Tls(folder / "ca.crt")))
    stack.push_async_callback(endpoint.close)
    for _ in range(2):
        async with serve(settings):
            assert await perdure.Client(endpoint).count() == 0
        write_certificate(folder, new_authority())


@pytest.mark.etcd
async def test_the_other_roles_and_etcd_refuse_anyone_without_the_internal_certificate(tmp_path, stack):
    authority = new_authority()
    peer = write_certificate(tmp_path / "peer", authority, PEER)
    foreign = write_certificate(tmp_path / "foreign", new_authority(), PEER)
    etcd = stack.enter_context(Etcd(tmp_path, fsync=False, tls=write_certificate(tmp_path / "etcd", authority)))
    history = await stack.enter_async_context(
        serve(Settings(etcd=(etcd.url,), roles=("history",), peer_tls=peer, etcd_tls=peer))
    )

    async def reach_history(*files):
        endpoint = StreamEndpoint(history.address, "History", Credentials(Tls(*files, server_name=PEER_NAME)))
        stack.push_async_callback(endpoint.close)
        await endpoint.call(calls.REPORT_SESSIONS, ReportSessionsRequest())

    async def reach_etcd(*files):
        store = EtcdStore([etcd.url], Tls(*files))
        stack.push_async_callback(store.close)
        await store.commit([])

    for reach in (reach_history, reach_etcd):
        await reach(peer / "ca.crt", peer / "tls.crt", peer / "tls.key")
        for files in ((), (foreign / "tls.crt", foreign / "tls.key")):
            with pytest.raises(Unavailable):
                await reach(peer / "ca.crt", *files)


@pytest.mark.etcd
async def test_the_store_logs_in_to_etcd_and_again_when_etcd_forgets(tmp_path, stack):
    etcd = stack.enter_context(Etcd(tmp_path, "--bcrypt-cost=4"))
    with grpc.insecure_channel(f"127.0.0.1:{etcd.port}") as channel:
        auth = rpc.AuthStub(channel)
        auth.UserAdd(rpc.AuthUserAddRequest(name="root", password="sesame", options={}))
        auth.UserGrantRole(rpc.AuthUserGrantRoleRequest(user="root", role="root"))
        auth.AuthEnable(rpc.AuthEnableRequest())
    password = tmp_path / "password"
    store = EtcdStore([etcd.url], login=Login("root", password))
    stack.push_async_callback(store.close)

    password.write_text("wrong\n")
    with pytest.raises(InvalidArgument, match="invalid user ID or password"):
        await store.commit([])
    password.write_text("sesame\n")
    revision = await store.commit([Put(b"/perdure/a", b"1", (await store.lease(60)).id)])
    assert (await anext(store.watch(b"/perdure/", revision - 1)))[0].value == b"1"

    with grpc.insecure_channel(f"127.0.0.1:{etcd.port}") as channel:
        auth = rpc.AuthStub(channel)
        token = auth.Authenticate(rpc.AuthenticateRequest(name="root", password="sesame")).token
        change = rpc.AuthUserChangePasswordRequest(name="root", password="changed")
        auth.UserChangePassword(change, metadata=[("token", token)])
    with pytest.raises(StoreUnavailable, match="invalid user ID or password"):
        await store.read([Range(b"/perdure/a")])
    password.write_text("changed")
    assert (await store.read([Range(b"/perdure/a")]))[0].total == 1


@pytest.mark.etcd
async def test_readiness_follows_the_store_and_liveness_does_not(tmp_path, stack):
    etcd = stack.enter_context(Etcd(tmp_path))
    server = await stack.enter_async_context(serve(Settings("127.0.0.1:0", etcd=(etcd.url,), health="127.0.0.1:0")))
    session = await stack.enter_async_context(aiohttp.ClientSession(f"http://{server.health_address}"))

    async def probes_say(*expected):
        return tuple([(await session.get(path)).status for path in ("/readyz", "/livez")]) == expected

    await eventually(lambda: probes_say(200, 200))
    etcd.kill()
    with pytest.raises(StoreUnavailable):
        await server.store.commit([])
    assert await probes_say(503, 200)
    await asyncio.to_thread(etcd.start)
    await eventually(lambda: probes_say(200, 200))


async def test_a_client_takes_its_credentials_from_the_environment(guarded, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(guarded.kubernetes.token(guarded.kubernetes.account("default")))
    monkeypatch.setenv("PERDURE_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("PERDURE_CA_FILE", str(tmp_path / "missing"))
    with pytest.raises(InvalidArgument, match=r"Cannot read .*missing"):
        await perdure.Client.connect(guarded.server.address)
    monkeypatch.setenv("PERDURE_CA_FILE", str(guarded.ca_file))
    async with await perdure.Client.connect(guarded.server.address) as client:
        assert await client.count() == 0


async def test_a_token_is_never_sent_without_tls(server, stack):
    plain, with_token = (StreamEndpoint(server.address, credentials=Credentials(token=each)) for each in ("", "secret"))
    for endpoint in (plain, with_token):
        stack.push_async_callback(endpoint.close)
    await retry_forever(lambda: plain.call(calls.GET_SYSTEM_INFO, api.GetSystemInfoRequest()))
    with pytest.raises(Unavailable, match="Cannot reach"):
        await with_token.call(calls.GET_SYSTEM_INFO, api.GetSystemInfoRequest())


async def test_a_certificate_without_its_key_is_named_at_the_start(tmp_path):
    folder, other = (write_certificate(tmp_path / name, new_authority()) for name in "ab")
    (folder / "tls.key").write_bytes((other / "tls.key").read_bytes())
    with pytest.raises(BadSettings, match=r"tls\.key are not a PEM certificate with its key"):
        async with serve(Settings("127.0.0.1:0", tls=folder)):
            pass
