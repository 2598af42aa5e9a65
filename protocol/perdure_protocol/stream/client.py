"""The client end of a batched stream."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from functools import partial

from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from perdure_protocol import calls, limits
from perdure_protocol.credentials import Credentials
from perdure_protocol.endpoint import Call, Request, Response, deadline
from perdure_protocol.errors import CallError, InvalidArgument, Moved, Unauthenticated, Unavailable, from_status
from perdure_protocol.large_values import SET_STORAGE
from perdure_protocol.proto.stream_pb2 import Batch, Frame
from perdure_protocol.stream import keepalive
from perdure_protocol.stream.frames import PRESENT_TOKEN, Service, WriteBuffer, exchange_path
from perdure_protocol.stream.standby import Standby
from perdure_protocol.transport.channel import Channel
from perdure_protocol.transport.client import ClientConnection, ClientStream
from perdure_protocol.transport.connection import TICK_SECONDS
from perdure_protocol.transport.wire import prefixed
from perdure_protocol.util.background import Background
from perdure_protocol.util.promise import Promise, rejected

_TOKEN_CHECK_SECONDS = 1
_KEEP_ALIVE = calls.KEEP_ALIVE.name

# A call that has no reply yet: its promise, name, body and deadline, and the token that it was made with.
_OpenCall = tuple[Promise[bytes], str, bytes, float | None, bytes]


class StreamEndpoint:
    """An Endpoint in another process. When the stream breaks, its calls fail and the next call opens another.

    The credentials default to those that the PERDURE_* environment variables name.
    """

    def __init__(self, address: str, service: Service = "Frontend", credentials: Credentials | None = None) -> None:
        self.address = address
        self._path = exchange_path(service).encode()
        self._credentials = credentials or Credentials.from_environment()
        self._token = self._credentials.read_token()
        tls, is_api = self._credentials.tls, service == "Frontend"
        pings = keepalive.API_CLIENT if is_api else keepalive.PEER
        # A proxy in the environment is for leaving the cluster, and hosts dial each other by IP address.
        self._channel = Channel(address, tls, pings, keepalive.CONNECT_SECONDS, use_proxy=is_api)
        self._standby = Standby(address, tls, lambda: self._token)
        self._loop = asyncio.get_running_loop()
        self._last_id = 0
        self._calls: dict[int, _OpenCall] = {}
        # None until the server has accepted a stream. No call has been sent before then.
        self._write_buffer: WriteBuffer | None = None
        self._running: asyncio.Task[None] | None = None
        self._background = Background()
        self._closed = False

    def call(self, call: Call[Request, Response], request: Request) -> Promise[Response]:
        name, body = call.name, request.SerializeToString()
        if len(body) > limits.MESSAGE_BYTES:
            problem = f"The {name} request is {len(body)} bytes; the limit is {limits.MESSAGE_BYTES}."
            return rejected(InvalidArgument(f"{problem} {SET_STORAGE}"))
        reply: Promise[bytes] = Promise()
        if name == _KEEP_ALIVE and not self._closed:
            standby = self._background.spawn(self._standby.hold(name, body))
            reply.always(lambda _: standby.cancel())
        self._start(reply, name, body, deadline.get())
        return reply.then(call.response.FromString)

    async def close(self) -> None:
        self._closed = True
        await self._background.close()
        self._end_stream(Unavailable(f"The connection to {self.address} was closed."))
        await self._channel.close()

    def _start(self, reply: Promise[bytes], name: str, body: bytes, ends: float | None) -> None:
        if self._closed:
            reply.reject(Moved(f"The connection to {self.address} is closed."))
            return
        self._last_id = id = self._last_id + 1
        self._calls[id] = (reply, name, body, ends, self._token)
        reply.on_cancel = partial(self._cancel, id)
        if self._write_buffer:
            self._write_buffer.add(id, body, name, 0 if ends is None else self._timeout(ends))
        elif self._running is None:
            self._running = self._background.spawn(self._run())

    def _timeout(self, ends: float) -> float:
        return max(ends - self._loop.time(), 0.001)

    def _cancel(self, id: int) -> None:
        if self._calls.pop(id, None) and self._write_buffer:
            # A frame with no call cancels the one with its id.
            self._write_buffer.add(id)

    async def _run(self) -> None:
        """Opens a stream, and then keeps its token up to date until it ends."""
        self._renew_token()
        try:
            connection = await self._channel.connect()
        except Moved as error:
            self._stream_ended(error.message)
            return
        _Exchange(connection, self._path, self._stream_accepted, self._reply_received, self._stream_ended)
        while self._credentials.token_file:
            await asyncio.sleep(_TOKEN_CHECK_SECONDS)
            self._renew_token()

    def _stream_accepted(self, write_buffer: WriteBuffer) -> None:
        self._write_buffer = write_buffer
        if self._token:
            write_buffer.add(0, self._token, PRESENT_TOKEN)
        for id, (_, name, body, ends, _) in self._calls.items():
            write_buffer.add(id, body, name, 0 if ends is None else self._timeout(ends))

    def _reply_received(self, frame: Frame) -> None:
        # Parsed first: if this fails the stream ends, which fails only the calls that are still open.
        error = from_status(Status.FromString(frame.body)) if frame.failed else None
        call = self._calls.pop(frame.id, None)
        if call is None:
            return
        if error is None:
            call[0].resolve(frame.body)
            return
        reply, name, body, ends, token = call
        if isinstance(error, Unauthenticated) and self._renew_token() != token:
            self._start(reply, name, body, ends)
        else:
            reply.reject(error)

    def _stream_ended(self, reason: str) -> None:
        if self._write_buffer:
            self._end_stream(Unavailable(f"Lost the connection to {self.address}: {reason}"))
        else:
            self._end_stream(Moved(f"Cannot reach {self.address}: {reason}"))

    def _end_stream(self, error: Unavailable) -> None:
        if self._running:
            self._running.cancel()
        self._write_buffer = self._running = None
        failed, self._calls = self._calls, {}
        for reply, *_ in failed.values():
            # An exception of its own for each, since raising one adds to its traceback.
            reply.reject(type(error)(error.message))

    def _renew_token(self) -> bytes:
        """Sends a changed token on the open stream. Keeps the last token while its file is missing or empty."""
        with contextlib.suppress(InvalidArgument):
            token = self._credentials.read_token()
            if token and token != self._token:
                self._token = token
                if self._write_buffer:
                    self._write_buffer.add(0, token, PRESENT_TOKEN)
        return self._token


class _Exchange(ClientStream):
    """One stream, which gives up if the server's heartbeats stop."""

    def __init__(
        self,
        connection: ClientConnection,
        path: bytes,
        on_accepted: Callable[[WriteBuffer], None],
        on_reply: Callable[[Frame], None],
        on_ended: Callable[[str], None],
    ) -> None:
        super().__init__(connection, path)
        self._on_accepted = on_accepted
        self._on_reply = on_reply
        self._on_ended = on_ended
        self._seconds_left: float = keepalive.CONNECT_SECONDS
        # No bound until the first heartbeat, since History and Matching send none.
        self._usual_wait = math.inf

    def accepted(self) -> None:
        self._seconds_left = math.inf
        self._on_accepted(WriteBuffer(self, lambda batch: self.send(prefixed(batch))))

    def message_received(self, message: bytes) -> None:
        try:
            batch = Batch.FromString(message)
            if next_within := batch.next_within:
                self._usual_wait = keepalive.MAX_SILENCE_SECONDS
            self._seconds_left = next_within or self._usual_wait
            for frame in batch.frames:
                self._on_reply(frame)
        except DecodeError:
            self.connection.abort("the server sent something that is not a batch of replies")

    def tick(self) -> None:
        self._seconds_left -= TICK_SECONDS
        if self._seconds_left <= 0:
            self.connection.abort("the server went silent")

    def ended(self, error: CallError | None) -> None:
        if error is None:
            # This end's half of the stream is still open.
            self.reset()
        self._on_ended(error.message if error else "the server ended the stream")
