"""The server end of a connection."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import Any

import ngh2

from perdure_protocol import limits
from perdure_protocol.endpoint import Caller
from perdure_protocol.errors import CallError, DeadlineExceeded, InvalidArgument, Unavailable, Unimplemented
from perdure_protocol.transport.connection import Connection, Keepalive, Stream
from perdure_protocol.transport.wire import ACCEPT_ENCODING, CONTENT_TYPE, OK, error_trailers, parse_timeout, prefixed

Metadata = dict[bytes, bytes]
# Takes a new call: its connection, its stream's id, and its headers.
Method = Callable[["ServerConnection", int, Metadata], "ServerStream"]

_RESPONSE_HEADERS = ((b":status", b"200"), CONTENT_TYPE, ACCEPT_ENCODING)
_UNSUPPORTED_MEDIA_TYPE = ((b":status", b"415"),)


class Server:
    """The methods that a listener serves, by path, and its connections."""

    def __init__(self, keepalive: Keepalive) -> None:
        self.keepalive = keepalive
        self.methods: dict[bytes, Method] = {}
        self.connections: dict[ServerConnection, None] = {}
        self.is_closed = False

    def new_connection(self) -> "ServerConnection":
        return ServerConnection(self)

    def close(self) -> None:
        """Fails every call with Unavailable, which clients retry."""
        self.is_closed = True
        for connection in list(self.connections):
            connection.flush()
            for stream in list(connection.streams.values()):
                stream.fail(Unavailable("This host is stopping."))
            connection.write()
            connection.abort("the server is stopping")


class ServerConnection(Connection):
    def __init__(self, server: Server) -> None:
        super().__init__(ngh2.Role.SERVER, server.keepalive)
        self._server = server
        # The names in the client's certificate, if TLS has verified one.
        self.certified: tuple[str, ...] = ()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._server.connections[self] = None
        self.certified = _names_in(transport.get_extra_info("peercert") or {})
        super().connection_made(transport)
        # A TLS handshake can outlast its listener.
        if self._server.is_closed:
            self.abort("the server has stopped")

    def closed(self, reason: str) -> None:
        del self._server.connections[self]
        super().closed(reason)

    def handle(self, event: ngh2.Event) -> None:
        if type(event) is ngh2.RequestReceived:
            self._accept(event)
        elif type(event) is ngh2.TrailersReceived and (stream := self.streams.get(event.stream_id)):
            stream.fail(InvalidArgument("A gRPC request has no trailers."))

    def _accept(self, request: ngh2.RequestReceived) -> None:
        id, metadata = request.stream_id, dict(request.headers)
        if not metadata.get(b"content-type", b"").startswith(CONTENT_TYPE[1]):
            with contextlib.suppress(ngh2.NGH2Error):
                self.http.send_response(id, _UNSUPPORTED_MEDIA_TYPE, end_stream=True)
            return
        path = metadata.get(b":path", b"")
        method = self._server.methods.get(path)
        stream = (method or ServerStream)(self, id, metadata)
        try:
            if method is None:
                raise Unimplemented(f"This port does not serve {path[:200].decode(errors='replace')}.")
            if timeout := metadata.get(b"grpc-timeout"):
                stream.deadline = self.loop.time() + parse_timeout(timeout)
            stream.opened()
            if request.end_stream:
                stream.peer_finished()
        except CallError as error:
            stream.fail(error)


class ServerStream(Stream):
    """A call that this process serves. `closed` is called however it ends, except by `reply` or `finish`."""

    __slots__ = ("_has_begun", "deadline", "metadata")

    connection: ServerConnection

    def __init__(
        self, connection: ServerConnection, id: int, metadata: Metadata, max_message_bytes: int = limits.MESSAGE_BYTES
    ) -> None:
        super().__init__(connection, id, max_message_bytes, metadata.get(b"grpc-encoding", b""))
        self.metadata = metadata
        # In the event loop's time.
        self.deadline: float | None = None
        self._has_begun = False

    def opened(self) -> None:
        """Called before any message. May raise CallError, which ends the call."""

    def caller(self) -> Caller:
        authorization = self.metadata.get(b"authorization", b"")
        if authorization[:7].lower() == b"bearer ":
            return Caller(authorization[7:])
        return Caller(certified=self.connection.certified)

    def begin(self) -> None:
        """Sends the response's headers, after which `send` may be called."""
        self._has_begun = True
        with contextlib.suppress(ngh2.NGH2Error):
            self.connection.http.send_response(self.id, _RESPONSE_HEADERS)
        self.connection.flush_soon()

    def reply(self, message: bytes) -> None:
        """The whole response of a unary call."""
        http, id = self.connection.http, self.id
        self.detach()
        try:
            http.send_response(id, _RESPONSE_HEADERS)
            http.send_data(id, prefixed(message))
            http.send_trailers(id, OK)
        except ngh2.NGH2Error:
            # The caller has gone, and the event that says so is still to be handled.
            return
        self.connection.flush_soon()

    def finish(self, error: CallError | None = None) -> None:
        trailers = error_trailers(error) if error else OK
        self.detach()
        with contextlib.suppress(ngh2.NGH2Error):
            if self._has_begun:
                self.connection.http.send_trailers(self.id, trailers)
            else:
                self.connection.http.send_response(self.id, (*_RESPONSE_HEADERS, *trailers), end_stream=True)
        self.connection.flush_soon()

    def fail(self, error: CallError) -> None:
        if self.is_open:
            self.finish(error)
            self.closed(error.message)

    def tick(self) -> None:
        if self.connection.loop.time() > (self.deadline or math.inf):
            self.fail(DeadlineExceeded("Deadline Exceeded"))


class UnaryStream(ServerStream):
    """A call with one request."""

    __slots__ = ("_request",)

    def opened(self) -> None:
        self._request: bytes | None = None

    def request_received(self, request: bytes) -> None:
        """May raise CallError, which ends the call."""
        raise NotImplementedError

    def message_received(self, message: bytes) -> None:
        if self._request is not None:
            raise InvalidArgument("This call takes one request, and was sent more.")
        self._request = message

    def peer_finished(self) -> None:
        request, self._request = self._request, None
        if request is None:
            raise InvalidArgument("The call ended without a whole request.")
        self.request_received(request)


def _names_in(certificate: dict[str, Any]) -> tuple[str, ...]:
    common_names = [value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"]
    alternative_names = [value for _, value in certificate.get("subjectAltName", ()) if isinstance(value, str)]
    return (*common_names, *alternative_names)
