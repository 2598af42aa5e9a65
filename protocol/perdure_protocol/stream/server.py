"""The server end of a batched stream."""

import asyncio
import contextlib
import contextvars
from functools import partial

from google.protobuf.message import DecodeError

from perdure_protocol import limits
from perdure_protocol.endpoint import Handlers, caller, deadline
from perdure_protocol.errors import CallError, InvalidArgument, Moved, ResourceExhausted, Unavailable
from perdure_protocol.proto.stream_pb2 import Batch, Frame
from perdure_protocol.stream.frames import MAX_BATCH_BYTES, PRESENT_TOKEN, Service, WriteBuffer, exchange_path
from perdure_protocol.stream.keepalive import HEARTBEAT_SECONDS, LARGE_BATCH_BYTES, heartbeat
from perdure_protocol.transport.connection import TICK_SECONDS
from perdure_protocol.transport.server import Metadata, Method, ServerConnection, ServerStream
from perdure_protocol.transport.wire import prefixed
from perdure_protocol.util.promise import Promise

_DRAIN_SECONDS = 2
# Past this, a stream's requests wait. Otherwise a caller that never reads its replies could fill memory with them.
_MAX_UNSENT_BYTES = 64 * limits.MIB


class Streams:
    """The streams that one listener has open."""

    def __init__(self) -> None:
        self.draining = False
        self.open: dict[_Exchange, None] = {}

    async def drain(self) -> None:
        """Refuses new calls, and waits until the replies that may carry a started task are written."""
        self.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                for stream in list(self.open):
                    while stream in self.open and stream.owes_replies():
                        await asyncio.sleep(0.005)


def stream_service(service: Service, handlers: Handlers, streams: Streams) -> dict[bytes, Method]:
    return {exchange_path(service).encode(): partial(_Exchange, handlers, streams, service == "Frontend")}


class _Exchange(ServerStream):
    def __init__(
        self,
        handlers: Handlers,
        streams: Streams,
        sends_heartbeats: bool,
        connection: ServerConnection,
        id: int,
        metadata: Metadata,
    ) -> None:
        super().__init__(connection, id, metadata, MAX_BATCH_BYTES)
        self._handlers = handlers
        self._streams = streams
        self._sends_heartbeats = sends_heartbeats
        self._caller = self.caller()
        # Each call starts in a copy of this.
        self._context = contextvars.Context()
        self._context.run(caller.set, self._caller)
        self._write_buffer = WriteBuffer(self, self._send_batch)
        # The name and the promise of each call that has no reply yet.
        self._running: dict[int, tuple[str, Promise[bytes]]] = {}
        # None until the first batch, so that a caller that sends no valid batch gets only its refusal.
        self._seconds_to_heartbeat: float | None = None
        streams.open[self] = None
        self._supervisor = connection.loop.create_task(self._supervise(), context=contextvars.Context())

    def owes_replies(self) -> bool:
        starts_task = {call.name for call in self._handlers.calls() if call.starts_task}
        return not self.connection.is_written or any(name in starts_task for name, _ in self._running.values())

    def opened(self) -> None:
        self.begin()

    def message_received(self, message: bytes) -> None:
        try:
            frames = Batch.FromString(message).frames
        except DecodeError:
            raise InvalidArgument("A message on the stream is not a Batch.") from None
        if self._sends_heartbeats and self._seconds_to_heartbeat is None:
            # Before any reply, since it starts the client's watchdog.
            self._send_heartbeat()
        for frame in frames:
            self._receive_frame(frame)

    def peer_finished(self) -> None:
        self._write_buffer.flush()
        self.finish()
        self.closed("the caller ended the stream")

    def tick(self) -> None:
        unsent_bytes = self.unsent_bytes
        if self._seconds_to_heartbeat is not None:
            self._seconds_to_heartbeat -= TICK_SECONDS
            if self._seconds_to_heartbeat <= 0 and not unsent_bytes:
                self._send_heartbeat()
        if unsent_bytes <= _MAX_UNSENT_BYTES:
            self.resume_reading()
        super().tick()

    def closed(self, reason: str) -> None:
        del self._streams.open[self]
        self._supervisor.cancel()
        running, self._running = self._running, {}
        for _, reply in running.values():
            reply.cancel()

    async def _supervise(self) -> None:
        try:
            await self._handlers.supervise(self._caller)
        except CallError as error:
            self._write_buffer.flush()
            self.fail(error)
        finally:
            # An unexpected error must not leave a stream open that nobody checks.
            self.fail(Unavailable("The server ended the stream."))

    def _receive_frame(self, frame: Frame) -> None:
        id, name, running = frame.id, frame.call, self._running
        if id in running:
            running.pop(id)[1].cancel()
        if not name:
            return
        if name == PRESENT_TOKEN:
            self._caller.token = frame.body
        elif self._streams.draining:
            self._refuse(id, Moved("This host is stopping."))
        elif len(running) >= limits.CALLS_PER_STREAM:
            self._refuse(id, ResourceExhausted(f"A stream may have {limits.CALLS_PER_STREAM} calls open."))
        else:
            reply = self._context.copy().run(self._answer, name, frame)
            running[id] = (name, reply)
            reply.then(partial(self._answered, id), partial(self._failed, id))

    def _answer(self, name: str, frame: Frame) -> Promise[bytes]:
        if (timeout := frame.timeout) > 0:
            deadline.set(self.connection.loop.time() + timeout)
        return self._handlers.answer(name, frame.body)

    def _answered(self, id: int, body: bytes) -> None:
        if self._running.pop(id, None):
            self._write_buffer.add(id, body)

    def _failed(self, id: int, error: BaseException) -> None:
        if self._running.pop(id, None):
            self._refuse(id, error if isinstance(error, CallError) else Unavailable("The server gave up the call."))

    def _refuse(self, id: int, error: CallError) -> None:
        self._write_buffer.add(id, error.to_status().SerializeToString(), refusal=True)

    def _send_batch(self, batch: bytes) -> None:
        if self._sends_heartbeats and len(batch) > LARGE_BATCH_BYTES:
            self._send_heartbeat(len(batch))
        self.send(prefixed(batch))
        if self.unsent_bytes > _MAX_UNSENT_BYTES:
            self.pause_reading()

    def _send_heartbeat(self, next_batch_bytes: int = 0) -> None:
        self._seconds_to_heartbeat = HEARTBEAT_SECONDS
        self.send(prefixed(heartbeat(next_batch_bytes)))
