"""The gRPC servers: one for clients and workers, and one for other hosts."""

import asyncio
import socket
import ssl
from collections.abc import Mapping

from perdure_operator.frontend.grpc_services import SERVICES, unary_services
from perdure_protocol.credentials import Tls
from perdure_protocol.endpoint import Handlers
from perdure_protocol.stream import keepalive
from perdure_protocol.stream.server import Streams, stream_service
from perdure_protocol.transport.server import Method, Server
from perdure_protocol.util.addresses import join_address, listening_socket
from perdure_server.introspection import introspection_services
from perdure_server.settings import BadSettings, split_address
from perdure_server.tls import server_context


class Listener:
    """Takes its ports at once, so that their numbers are known, and accepts connections once it serves."""

    def __init__(self, address: str, tls: Tls | None, for_peers: bool = False) -> None:
        self._server = Server(keepalive.PEER if for_peers else keepalive.API_SERVER)
        self._ports: list[tuple[socket.socket, ssl.SSLContext | None]] = []
        self._acceptors: list[asyncio.Server] = []
        self._streams = Streams()
        self.address = self.bind(address, tls)

    def bind(self, address: str, tls: Tls | None) -> str:
        host, port = split_address(address)
        context = server_context(tls, protocols=["h2"]) if tls else None
        try:
            listening = listening_socket(host, port)
        except OSError as error:
            reason = f"Cannot listen on {join_address(host, port)}. Is another server using it? {error.strerror}"
            raise BadSettings(reason) from None
        self._ports.append((listening, context))
        return join_address(host, listening.getsockname()[1])

    async def serve_api(self, api: Handlers, identify: bool) -> None:
        await self._serve(
            stream_service("Frontend", api, self._streams)
            | unary_services(api, identify)
            | introspection_services([service.full_name for service in SERVICES])
        )

    async def serve_peers(self, handlers: dict[str, Handlers]) -> None:
        await self._serve(
            stream_service("History", handlers.get("history", Handlers()), self._streams)
            | stream_service("Matching", handlers.get("matching", Handlers()), self._streams)
        )

    async def close(self) -> None:
        await self._streams.drain()
        while self._acceptors:
            self._acceptors.pop().close()
        while self._ports:
            self._ports.pop()[0].close()
        self._server.close()
        # The transports close their sockets, and the calls see their cancellation, in the next turn of the loop.
        await asyncio.sleep(0)

    async def _serve(self, methods: Mapping[bytes, Method]) -> None:
        self._server.methods.update(methods)
        loop = asyncio.get_running_loop()
        for listening, context in self._ports:
            acceptor = await loop.create_server(
                self._server.new_connection, sock=listening, ssl=context, backlog=socket.SOMAXCONN
            )
            self._acceptors.append(acceptor)
