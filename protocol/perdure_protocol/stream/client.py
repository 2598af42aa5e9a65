"""The client end of a batched stream."""

import asyncio
import contextlib
import itertools

import grpc
from google.rpc.status_pb2 import Status

from perdure_protocol import limits
from perdure_protocol.credentials import Credentials, Dialer
from perdure_protocol.endpoint import Call, Request, Response, deadline
from perdure_protocol.errors import InvalidArgument, Moved, Unauthenticated, Unavailable, from_status
from perdure_protocol.proto.stream_pb2 import Batch, Frame
from perdure_protocol.stream.frames import MAX_BATCH_BYTES, PRESENT_TOKEN, Service, WriteBuffer
from perdure_protocol.stream.keepalive import API_CLIENT_OPTIONS, PEER_OPTIONS, HeartbeatWatchdog
from perdure_protocol.util.background import Background

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", MAX_BATCH_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Also how long one attempt to connect may take. The default of 20 s would outlast a worker's session.
    ("grpc.min_reconnect_backoff_ms", 4000),
    ("grpc.use_local_subchannel_pool", 1),
)
# A proxy in the environment is for leaving the cluster, and hosts dial each other by IP address.
_PEER_OPTIONS = (*PEER_OPTIONS, ("grpc.enable_http_proxy", 0))
_TOKEN_CHECK_SECONDS = 1


class StreamEndpoint:
    """An Endpoint in another process. When the stream breaks, its calls fail and the next call opens another.

    The credentials default to those that the PERDURE_* environment variables name.
    """

    def __init__(self, address: str, service: Service = "Frontend", credentials: Credentials | None = None) -> None:
        self.address = address
        self._method = f"/perdure.v1.{service}/Exchange"
        self._credentials = credentials or Credentials.from_environment()
        self._token = self._credentials.read_token()
        options = (*_CHANNEL_OPTIONS, *(API_CLIENT_OPTIONS if service == "Frontend" else _PEER_OPTIONS))
        self._dialer = Dialer(self._credentials.tls, options)
        self._channel = self._dialer.channel(address)
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Frame]] = {}
        self._write_buffer: WriteBuffer | None = None
        self._background = Background()
        self._closed = False
        self._went_silent = False

    async def call(self, call: Call[Request, Response], request: Request) -> Response:
        body = request.SerializeToString()
        if len(body) > limits.MESSAGE_BYTES:
            raise InvalidArgument(f"The {call.name} request is {len(body)} bytes; the limit is {limits.MESSAGE_BYTES}.")
        write_buffer = self._write_buffer or self._open()
        id, token = next(self._ids), self._token
        frame = write_buffer.add(id, body)
        frame.call = call.name
        ends = deadline.get()
        if ends is not None:
            frame.timeout = max(ends - self._loop.time(), 0.001)
        self._replies[id] = pending = self._loop.create_future()
        try:
            reply = await pending
        except asyncio.CancelledError:
            if self._replies.pop(id, None):
                # A frame with no call cancels the one with its id.
                write_buffer.add(id)
            raise
        if reply.failed:
            error = from_status(Status.FromString(reply.body))
            if isinstance(error, Unauthenticated) and self._renew_token() != token:
                return await self.call(call, request)
            raise error
        return call.response.FromString(reply.body)

    async def close(self) -> None:
        self._closed = True
        await self._background.close()
        self._fail_calls(Unavailable(f"The connection to {self.address} was closed."))
        await self._channel.close()

    def _open(self) -> WriteBuffer:
        if self._closed:
            raise Moved(f"The connection to {self.address} is closed.")
        # gRPC would go on using a silent connection until its ping times out.
        if self._dialer.reload() or self._went_silent:
            self._went_silent = False
            self._background.spawn(self._channel.close())
            self._channel = self._dialer.channel(self.address)
        token = self._renew_token()
        self._write_buffer = WriteBuffer()
        if token:
            self._write_buffer.add(0, token).call = PRESENT_TOKEN
        self._background.spawn(self._run(self._write_buffer))
        return self._write_buffer

    async def _run(self, write_buffer: WriteBuffer) -> None:
        stream: grpc.aio.StreamStreamCall[bytes, Batch]
        stream = self._channel.stream_stream(self._method, response_deserializer=Batch.FromString)()
        token_watcher = self._background.spawn(self._watch_token())
        watchdog = HeartbeatWatchdog()
        silence_watcher = self._background.spawn(self._cancel_on_silence(watchdog, stream))
        writer = None
        reason = "the server ended the stream"
        try:
            await stream.wait_for_connection()
            writer = self._background.spawn(self._write(write_buffer, stream))
            async for batch in stream:
                watchdog.received(batch)
                for frame in batch.frames:
                    pending = self._replies.pop(frame.id, None)
                    if pending and not pending.done():
                        pending.set_result(frame)
        except grpc.aio.AioRpcError as error:
            reason = error.details() or error.code().name
        finally:
            stream.cancel()
            token_watcher.cancel()
            silence_watcher.cancel()
            if self._went_silent:
                reason = "the server went silent"
            if writer:
                writer.cancel()
                self._fail_calls(Unavailable(f"Lost the connection to {self.address}: {reason}"))
            else:
                self._fail_calls(Moved(f"Cannot reach {self.address}: {reason}"))

    async def _cancel_on_silence(
        self, watchdog: HeartbeatWatchdog, stream: "grpc.aio.StreamStreamCall[bytes, Batch]"
    ) -> None:
        await watchdog.until_expired()
        self._went_silent = True
        stream.cancel()

    async def _watch_token(self) -> None:
        while self._credentials.token_file:
            await asyncio.sleep(_TOKEN_CHECK_SECONDS)
            self._renew_token()

    def _renew_token(self) -> bytes:
        """Sends a changed token on the open stream. Keeps the last token while its file is missing or empty."""
        with contextlib.suppress(InvalidArgument):
            token = self._credentials.read_token()
            if token and token != self._token:
                self._token = token
                if self._write_buffer:
                    self._write_buffer.add(0, token).call = PRESENT_TOKEN
        return self._token

    @staticmethod
    async def _write(write_buffer: WriteBuffer, stream: "grpc.aio.StreamStreamCall[bytes, Batch]") -> None:
        # The reader gets the same error, and reports it.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await write_buffer.drain_into(stream.write)

    def _fail_calls(self, error: Unavailable) -> None:
        self._write_buffer = None
        replies, self._replies = self._replies, {}
        failure = Frame(failed=True, body=error.to_status().SerializeToString())
        for pending in replies.values():
            if not pending.done():
                pending.set_result(failure)
