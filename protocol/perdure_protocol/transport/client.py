"""The client end of a connection, and the calls on it."""

import asyncio
import contextlib
import math
from typing import Self

import ngh2

from perdure_protocol.errors import CallError, DeadlineExceeded, Unavailable
from perdure_protocol.transport.connection import TICK_SECONDS, Connection, Keepalive, Stream
from perdure_protocol.transport.wire import CONTENT_TYPE, Headers, error_in, prefixed, timeout_header

_MAX_UNREAD_MESSAGES = 64


class ClientConnection(Connection):
    def __init__(self, authority: str, is_secure: bool, keepalive: Keepalive) -> None:
        super().__init__(ngh2.Role.CLIENT, keepalive)
        self.pseudo_headers = (
            (b":method", b"POST"),
            (b":scheme", b"https" if is_secure else b"http"),
            (b":authority", authority.encode()),
        )
        # Resolves to "" at the server's first frame, or to the reason why none came. TLS 1.3 lets a client finish its
        # handshake before the server has accepted its certificate, so nothing earlier shows that calls can be sent.
        self.greeted: asyncio.Future[str] = self.loop.create_future()

    @property
    def takes_calls(self) -> bool:
        return not self.is_closed and self.http.can_send_request

    def handle(self, event: ngh2.Event) -> None:
        if type(event) is ngh2.ResponseReceived:
            if stream := self.streams.get(event.stream_id):
                stream.headers_received(event.headers, is_last=event.end_stream)
        elif type(event) is ngh2.TrailersReceived:
            if stream := self.streams.get(event.stream_id):
                stream.headers_received(event.headers, is_last=True)
        elif type(event) is ngh2.SettingsReceived and not self.greeted.done():
            self.greeted.set_result("")

    def closed(self, reason: str) -> None:
        super().closed(reason)
        if not self.greeted.done():
            self.greeted.set_result(reason)


class ClientStream(Stream):
    """A call that this process makes. Its connection must take calls."""

    __slots__ = ()

    def __init__(self, connection: ClientConnection, path: bytes, metadata: Headers = ()) -> None:
        headers = (*connection.pseudo_headers, (b":path", path), CONTENT_TYPE, (b"te", b"trailers"), *metadata)
        super().__init__(connection, connection.http.send_request(headers), math.inf)
        connection.flush_soon()

    def accepted(self) -> None:
        """The server has sent its headers."""

    def ended(self, error: CallError | None) -> None:
        """Called once, with None if the server reported success."""

    def headers_received(self, headers: Headers, is_last: bool) -> None:
        if error := error_in(dict(headers), is_last):
            self.fail(error)
        elif is_last:
            self.detach()
            self.ended(None)
        else:
            self.accepted()

    def peer_finished(self) -> None:
        raise Unavailable("the answer ended without trailers")

    def closed(self, reason: str) -> None:
        self.ended(Unavailable(reason))

    def fail(self, error: CallError) -> None:
        self.cancel()
        self.ended(error)

    def cancel(self) -> None:
        if self.is_open:
            self.detach()
            self.reset()

    def reset(self) -> None:
        with contextlib.suppress(ngh2.NGH2Error):
            self.connection.http.reset_stream(self.id)
        self.connection.flush_soon()


class UnaryCall(ClientStream):
    """Sends its request at once. The server enforces the deadline, and this end does so a tick later if it must."""

    __slots__ = ("_message", "_seconds_left", "reply")

    def __init__(
        self, connection: ClientConnection, path: bytes, request: bytes, metadata: Headers, seconds: float
    ) -> None:
        super().__init__(connection, path, (*metadata, timeout_header(seconds)))
        self.reply: asyncio.Future[bytes] = connection.loop.create_future()
        self._message: bytes | None = None
        self._seconds_left = seconds
        connection.http.send_data(self.id, prefixed(request), end_stream=True)
        connection.write()

    def message_received(self, message: bytes) -> None:
        self._message = message

    def tick(self) -> None:
        if self._seconds_left <= 0:
            self.fail(DeadlineExceeded("Deadline Exceeded"))
        self._seconds_left -= TICK_SECONDS

    def ended(self, error: CallError | None) -> None:
        if self.reply.done():
            return
        if error is None and self._message is not None:
            self.reply.set_result(self._message)
        else:
            self.reply.set_exception(error or Unavailable("the answer has no message"))


class StreamingCall(ClientStream):
    """Sends one request, and iterates over the messages of the answer. It has no deadline."""

    __slots__ = ("_messages",)

    def __init__(self, connection: ClientConnection, path: bytes, request: bytes, metadata: Headers) -> None:
        super().__init__(connection, path, metadata)
        # The last item is the error that ended the call, or None.
        self._messages: asyncio.Queue[bytes | CallError | None] = asyncio.Queue()
        connection.http.send_data(self.id, prefixed(request), end_stream=True)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._messages.empty():
            self.resume_reading()
        message = await self._messages.get()
        if isinstance(message, bytes):
            return message
        raise message or StopAsyncIteration

    def message_received(self, message: bytes) -> None:
        self._messages.put_nowait(message)
        if self._messages.qsize() > _MAX_UNREAD_MESSAGES:
            self.pause_reading()

    def ended(self, error: CallError | None) -> None:
        self._messages.put_nowait(error)
