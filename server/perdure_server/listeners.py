"""The gRPC servers: one for clients and workers, and one for other hosts."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from perdure_operator.frontend.grpc_services import SERVICES, unary_services
from perdure_protocol import limits
from perdure_protocol.credentials import Tls
from perdure_protocol.endpoint import Handlers
from perdure_protocol.stream.keepalive import API_SERVER_OPTIONS, PEER_OPTIONS
from perdure_protocol.stream.server import Streams, stream_service
from perdure_protocol.util.addresses import join_address
from perdure_server.settings import BadSettings, split_address
from perdure_server.tls import grpc_credentials

_MAX_PENDING_CALLS = 50_000
_OPTIONS = (
    ("grpc.keepalive_permit_without_calls", 1),
    # Well above Perdure's own limit, so that a large message gets Perdure's error, which names the limit.
    ("grpc.max_receive_message_length", 4 * limits.MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    # Past 1,000 calls that wait for the event loop, gRPC would answer CANCELLED, which clients do not retry.
    ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
    # Otherwise a second server would silently share the port.
    ("grpc.so_reuseport", 0),
)


class Listener:
    def __init__(self, address: str, tls: Tls | None, for_peers: bool = False) -> None:
        self._server = grpc.aio.server(options=(*_OPTIONS, *(PEER_OPTIONS if for_peers else API_SERVER_OPTIONS)))
        self._streams = Streams()
        self.address = self.bind(address, tls)

    def bind(self, address: str, tls: Tls | None) -> str:
        server = self._server
        # gRPC refuses an IPv4 address in brackets, which a manifest needs in order to suit both families.
        host, port = split_address(address)
        address = join_address(host, port)
        try:
            port = server.add_secure_port(address, grpc_credentials(tls)) if tls else server.add_insecure_port(address)
        except RuntimeError:
            raise BadSettings(f"Cannot listen on {address}. Is another server using it?") from None
        return join_address(host, port)

    async def serve_api(self, api: Handlers, identify: bool) -> None:
        self._server.add_generic_rpc_handlers(
            [stream_service("Frontend", api, self._streams), *unary_services(api, identify)]
        )
        names = [service.full_name for service in SERVICES]
        checks = health.aio.HealthServicer()
        for name in names:
            await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(checks, self._server)
        reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        await self._server.start()

    async def serve_peers(self, handlers: dict[str, Handlers]) -> None:
        self._server.add_generic_rpc_handlers(
            [
                stream_service("History", handlers.get("history", Handlers()), self._streams),
                stream_service("Matching", handlers.get("matching", Handlers()), self._streams),
            ]
        )
        await self._server.start()

    async def close(self) -> None:
        await self._streams.drain()
        await self._server.stop(None)
