"""gRPC's standard health and reflection services, which need no token."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from perdure_protocol import limits
from perdure_protocol.endpoint import Request
from perdure_protocol.errors import InvalidArgument, NotFound, ResourceExhausted
from perdure_protocol.transport.server import Metadata, Method, ServerConnection, ServerStream, UnaryStream
from perdure_protocol.transport.wire import prefixed

_HEALTH = "grpc.health.v1.Health"
_SERVING = HealthCheckResponse(status=HealthCheckResponse.SERVING).SerializeToString()
_UNKNOWN = HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN).SerializeToString()


def introspection_services(services: Sequence[str]) -> dict[bytes, Method]:
    # The empty name stands for the whole server.
    healthy = {"", *services}
    schema = reflection.ReflectionServicer([*services, _HEALTH, reflection.SERVICE_NAME])
    return {
        f"/{_HEALTH}/Check".encode(): partial(_HealthCheck, healthy),
        f"/{_HEALTH}/Watch".encode(): partial(_HealthWatch, healthy),
        f"/{reflection.SERVICE_NAME}/ServerReflectionInfo".encode(): partial(_Reflection, schema),
    }


class _HealthCheck(UnaryStream):
    def __init__(self, healthy: set[str], connection: ServerConnection, id: int, metadata: Metadata) -> None:
        super().__init__(connection, id, metadata)
        self._healthy = healthy

    def request_received(self, request: bytes) -> None:
        if not self._is_healthy(request):
            raise NotFound("This server has no such service.")
        self.reply(_SERVING)

    def _is_healthy(self, request: bytes) -> bool:
        return _parse(HealthCheckRequest, request).service in self._healthy


class _HealthWatch(_HealthCheck):
    """The status never changes while the server listens, so it is sent once and the call stays open."""

    def request_received(self, request: bytes) -> None:
        status = _SERVING if self._is_healthy(request) else _UNKNOWN
        self.begin()
        self.send(prefixed(status))


class _Reflection(ServerStream):
    def __init__(self, schema: Any, connection: ServerConnection, id: int, metadata: Metadata) -> None:
        super().__init__(connection, id, metadata)
        self._schema = schema

    def opened(self) -> None:
        self.begin()

    def message_received(self, message: bytes) -> None:
        if self.connection.http.queued_body_size() > limits.MESSAGE_BYTES:
            raise ResourceExhausted("Too many answers are unread.")
        for response in self._schema.ServerReflectionInfo([_parse(ServerReflectionRequest, message)], None):
            self.send(prefixed(response.SerializeToString()))

    def peer_finished(self) -> None:
        self.finish()


def _parse(kind: type[Request], message: bytes) -> Request:
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise InvalidArgument(f"The request is not a {kind.__name__}: {error}") from None
