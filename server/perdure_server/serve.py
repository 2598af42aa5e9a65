"""A server process: its store, its roles, its listeners and, with a kubeconfig, the operator."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from perdure_cluster.etcd import EtcdStore
from perdure_cluster.sqlite import SqliteStore
from perdure_cluster.store import Store
from perdure_controller.history import History
from perdure_protocol.background import Background
from perdure_protocol.clock import Clock
from perdure_protocol.endpoint import Endpoint, Routes
from perdure_protocol.stream.client import StreamEndpoint
from perdure_server.host import Host, World
from perdure_server.listeners import Listener
from perdure_server.settings import Settings


@dataclass(frozen=True)
class Server:
    # Of the API or, without the frontend role, of the listener for other hosts.
    address: str
    host: Host
    store: Store
    # Done only if the server cannot go on, with the reason.
    broken: asyncio.Future[None]

    @property
    def frontend(self) -> Endpoint:
        return self.host.handlers["frontend"]

    @property
    def history(self) -> History:
        if self.host.history is None:
            raise LookupError("This server does not have the history role.")
        return self.host.history


@asynccontextmanager
async def serve(
    settings: Settings, clock: Clock | None = None, intercept: Callable[[str, Routes], Routes] = World.intercept
) -> AsyncIterator[Server]:
    async with AsyncExitStack() as stack:
        api = _listen(stack, settings.listen) if "frontend" in settings.roles else None
        peers = _listen(stack, settings.peer_listen) if settings.etcd else None
        background = Background()
        store = _open_store(stack, settings, background)
        reader = stack.enter_context(ThreadPoolExecutor(1, "perdure-visibility"))
        world = World(store, StreamEndpoint, clock or Clock(), executor=reader, intercept=intercept)
        host = Host(world, settings.roles, peers.address if peers else "")
        stack.push_async_callback(host.close)
        # Stopping runs upwards: hand over while still listening, then stop listening, then stop the roles.
        for listener in filter(None, (api, peers)):
            stack.push_async_callback(listener.close)
        stack.push_async_callback(background.close)
        if peers:
            await peers.serve_peers(host.handlers)
        await host.start()
        stack.push_async_callback(host.hand_over)
        if api:
            await api.serve_api(host.handlers["frontend"])
        broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if api and settings.kubeconfig:
            # Importing kopf takes a second that a server without it should not pay.
            from perdure_operator.kubernetes.operator import run_operator

            broken = asyncio.create_task(run_operator(api.address, settings.kubeconfig, host.id))
            stack.push_async_callback(asyncio.wait, [broken])
            stack.callback(broken.cancel)
        yield Server(api.address if api else peers.address if peers else "", host, store, broken)


def _listen(stack: AsyncExitStack, address: str) -> Listener:
    listener = Listener(address)
    stack.push_async_callback(listener.close)
    return listener


def _open_store(stack: AsyncExitStack, settings: Settings, background: Background) -> Store:
    store: Store
    if settings.etcd:
        store = etcd = EtcdStore(settings.etcd)
        background.spawn(etcd.compact_forever())
    elif settings.data_dir:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        store = SqliteStore(
            settings.data_dir / "perdure.db", stack.enter_context(ThreadPoolExecutor(1, "perdure-store"))
        )
    else:
        store = SqliteStore(None, None)
    stack.push_async_callback(store.close)
    return store
