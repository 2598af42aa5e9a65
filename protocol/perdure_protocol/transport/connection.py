"""One HTTP/2 connection and its streams, at either end. Nothing here waits, so a call needs no task."""

import asyncio
import contextlib
import contextvars
import socket
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import ngh2

from perdure_protocol import limits
from perdure_protocol.errors import CallError
from perdure_protocol.transport.wire import Headers, MessageReader

# Silence and deadlines are counted in ticks, so that time in which this event loop was blocked is not held against the
# other end. One timer then serves all the calls of a connection.
TICK_SECONDS = 0.5

_READ_BYTES = 64 * 1024
_WRITE_BYTES = 256 * 1024
_STREAM_WINDOW_BYTES = 4 * limits.MIB
_CONNECTION_WINDOW_BYTES = 1024 * limits.MIB
# A burst, and a rate for each second. A worker that stops cancels all its calls at once.
_RESET_LIMIT = (2 * limits.CALLS_PER_STREAM, 10_000)
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False, stream_reset_rate_limit=_RESET_LIMIT, glitch_rate_limit=_RESET_LIMIT
)
_SETTINGS = {
    ngh2.Setting.INITIAL_WINDOW_SIZE: _STREAM_WINDOW_BYTES,
    ngh2.Setting.MAX_CONCURRENT_STREAMS: limits.CALLS_PER_STREAM,
}


class Keepalive(NamedTuple):
    """When to give up on a silent connection. All times are in seconds."""

    # The silence after which a ping is sent, and the further silence after which the connection is closed.
    ping_after: float
    ping_timeout: float
    # How long sent data may go unacknowledged by TCP. Only Linux has this.
    tcp_timeout: float
    # Whether to ping while no call is open.
    when_idle: bool = True


class Stream:
    """One gRPC call. A subclass overrides the callbacks that it needs."""

    __slots__ = ("_held", "_reader", "connection", "id")

    def __init__(self, connection: "Connection", id: int, max_message_bytes: float, encoding: bytes = b"") -> None:
        self.connection = connection
        self.id = id
        self._reader = MessageReader(max_message_bytes, encoding)
        # The data that has arrived since reading was paused, or None if it is not paused.
        self._held: list[ngh2.DataReceived] | None = None
        connection.streams[id] = self

    def headers_received(self, headers: Headers, is_last: bool) -> None:
        """A response's headers or its trailers."""

    def message_received(self, message: bytes) -> None:
        """May raise CallError, which ends the call."""

    def peer_finished(self) -> None:
        """The other end will send no more. May raise CallError, which ends the call."""

    def tick(self) -> None:
        """Called every TICK_SECONDS."""

    def closed(self, reason: str) -> None:
        """The stream or its connection has gone. Called at most once, and not after `detach`."""

    def fail(self, error: CallError) -> None:
        """Ends the call, because of what the other end sent."""
        raise NotImplementedError

    @property
    def is_open(self) -> bool:
        return self.id in self.connection.streams

    @property
    def unsent_bytes(self) -> int:
        return self.connection.http.queued_body_size(self.id)

    def send(self, data: bytes) -> None:
        """Queues messages that have their prefixes."""
        try:
            self.connection.http.send_data(self.id, data)
        except ngh2.NGH2Error:
            # The stream has closed, and the event that says so is still to be handled.
            return
        self.connection.flush_soon()

    def detach(self) -> None:
        """No more callbacks are made, and whatever else arrives is dropped."""
        if self.connection.streams.pop(self.id, None) is not None and self._held:
            self.resume_reading()

    def pause_reading(self) -> None:
        """Held data is not acknowledged, so flow control stops the sender once it has filled its window."""
        if self._held is None and self.is_open:
            self._held = []

    def resume_reading(self) -> None:
        held, self._held = self._held, None
        for event in held or ():
            self.connection.deliver(event)
            self.connection.flush_soon()

    def _receive(self, event: ngh2.DataReceived) -> None:
        try:
            for message in self._reader.feed(event.data):
                if self.is_open:
                    self.message_received(message)
            if event.end_stream and self.is_open:
                self.peer_finished()
        except CallError as error:
            self.fail(error)


class Connection(asyncio.BufferedProtocol):
    def __init__(self, role: ngh2.Role, keepalive: Keepalive) -> None:
        self.http = ngh2.Connection(role, _CONFIGURATION)
        self.streams: dict[int, Stream] = {}
        self.loop = asyncio.get_running_loop()
        # Callbacks must not inherit the caller or the deadline of whichever call happened to schedule them.
        self.context = contextvars.Context()
        self.is_closed = False
        self._keepalive = keepalive
        # None until the connection is made.
        self._ticker: asyncio.TimerHandle | None = None
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._silent_seconds = 0.0
        self._pinged = False
        self._writing_paused = False
        self._flush_is_due = False
        self._before_flush: list[Callable[[], None]] = []

    def handle(self, event: ngh2.Event) -> None:
        """Takes the events that only one end has."""

    @property
    def is_written(self) -> bool:
        return not (self._flush_is_due or self.http.queued_body_size() or self.transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self.is_closed:
            self.transport.abort()
            return
        self._ticker = self.loop.call_later(TICK_SECONDS, self._tick, context=self.context)
        try:
            _tune(transport.get_extra_info("socket"), self._keepalive)
        except OSError as error:
            self.abort(str(error))
            return
        self.http.initiate_connection(_SETTINGS)
        self.http.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        self.flush_soon()

    def connection_lost(self, error: Exception | None) -> None:
        self.abort(str(error or "") or "the other end closed the connection")

    def pause_writing(self) -> None:
        self._writing_paused = True

    def resume_writing(self) -> None:
        self._writing_paused = False
        self.flush_soon()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._silent_seconds = 0
        self._pinged = False
        try:
            self.http.receive_data(self._buffer[:nbytes])
        except ngh2.NGH2Error as error:
            self.abort(f"the other end does not speak HTTP/2 ({error})")
            return
        self._handle_events()
        if not self.is_closed and self.http.want_write:
            self.flush_soon()

    def deliver(self, event: ngh2.DataReceived) -> None:
        id = event.stream_id
        stream = self.streams.get(id)
        if stream is not None and stream._held is not None:
            stream._held.append(event)
            return
        try:  # noqa: SIM105 (a context manager would cost more than the rest of this method)
            self.http.acknowledge_received_data(len(event.data), id)
        except ngh2.ConnectionStateError:
            # The connection ended in the read that brought this data, which still counts.
            pass
        if stream is not None:
            stream._receive(event)

    def flush_soon(self) -> None:
        """Whatever is queued in this turn of the event loop goes out in one write."""
        if not self._flush_is_due:
            self._flush_is_due = True
            self.loop.call_soon(self.flush, context=self.context)

    def before_flush(self, callback: Callable[[], None]) -> None:
        """Calls back at the end of this turn of the event loop, in time for what it queues to join the write."""
        self._before_flush.append(callback)
        self.flush_soon()

    def flush(self) -> None:
        while self._before_flush:
            self._before_flush.pop()()
        self._flush_is_due = False
        self.write()
        self._handle_events()

    def write(self) -> None:
        """Writes what the socket has room for. The rest stays with libnghttp2, where a ping can overtake it."""
        while not (self._writing_paused or self.is_closed or self.transport.is_closing()):
            data = self.http.data_to_send(_WRITE_BYTES)
            if data:
                self.transport.write(data)
            if len(data) < _WRITE_BYTES:
                return

    def abort(self, reason: str) -> None:
        if not self.is_closed:
            self.is_closed = True
            if self._ticker:
                self._ticker.cancel()
                self.transport.abort()
            self.closed(reason)

    def closed(self, reason: str) -> None:
        for id in list(self.streams):
            self._close_stream(id, reason)

    def _handle_events(self) -> None:
        for event in self.http.events():
            if self.is_closed:
                return
            if type(event) is ngh2.DataReceived:
                self.deliver(event)
            elif type(event) is ngh2.StreamClosed:
                if event.stream_id in self.streams:
                    self._close_stream(event.stream_id, f"the stream was reset with HTTP/2 code {event.error_code}")
            elif type(event) is ngh2.ConnectionClosed:
                self.abort(f"the connection ended with HTTP/2 code {event.error_code}")
            else:
                self.handle(event)

    def _close_stream(self, id: int, reason: str) -> None:
        if stream := self.streams.get(id):
            stream.detach()
            stream.closed(reason)

    def _tick(self) -> None:
        self._ticker = self.loop.call_later(TICK_SECONDS, self._tick, context=self.context)
        if self.streams or self._keepalive.when_idle:
            self._check_silence()
        for stream in list(self.streams.values()):
            if stream.is_open:
                stream.tick()

    def _check_silence(self) -> None:
        self._silent_seconds += TICK_SECONDS
        overdue = self._silent_seconds - self._keepalive.ping_after
        if overdue >= self._keepalive.ping_timeout:
            self.abort("ping timeout")
        elif overdue >= 0 and not self._pinged:
            self._pinged = True
            with contextlib.suppress(ngh2.ConnectionStateError):
                self.http.ping()
            self.flush_soon()


def _tune(connected: Any, keepalive: Keepalive) -> None:
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(keepalive.tcp_timeout * 1000))
