"""The write buffer that packs frames into batches, which both ends of a stream use."""

from collections.abc import Callable
from typing import Literal

from perdure_protocol import limits
from perdure_protocol.proto.stream_pb2 import Batch
from perdure_protocol.transport.connection import Stream

Service = Literal["Frontend", "History", "Matching"]

# A frame with this call holds the bearer token for the frames after it, and gets no reply.
PRESENT_TOKEN = "PresentToken"

_FULL_BATCH_BYTES = limits.MIB
# With no bound, all calls in flight converge into one batch, and each process idles while another handles it.
_FULL_BATCH_FRAMES = 16
_FRAMING_BYTES = 64
MAX_BATCH_BYTES = limits.MESSAGE_BYTES + 2 * _FULL_BATCH_BYTES


def exchange_path(service: Service) -> str:
    return f"/perdure.v1.{service}/Exchange"


class WriteBuffer:
    """Gathers frames into a batch, which goes out when it is full, or else at the end of this turn of the loop."""

    __slots__ = ("_add_frame", "_batch", "_bytes_left", "_connection", "_frames_left", "_send")

    def __init__(self, stream: Stream, send: Callable[[bytes], None]) -> None:
        self._connection = stream.connection
        self._send = send
        self._batch: Batch | None = None
        self._add_frame = Batch().frames.add
        # What the batch can still take.
        self._bytes_left = self._frames_left = 0

    def add(self, id: int, body: bytes = b"", call: str = "", timeout: float = 0, *, refusal: bool = False) -> None:
        if self._batch is None:
            self._batch = Batch()
            self._add_frame = self._batch.frames.add
            self._bytes_left, self._frames_left = _FULL_BATCH_BYTES, _FULL_BATCH_FRAMES
            self._connection.before_flush(self.flush)
        # Assigning a field is cheaper than passing it by name.
        frame = self._add_frame()
        frame.id = id
        frame.body = body
        if call:
            frame.call = call
        if timeout:
            frame.timeout = timeout
        if refusal:
            # A refusal makes no work for the other end, and under overload most replies are refusals.
            frame.failed = True
        else:
            self._frames_left -= 1
        self._bytes_left -= len(body) + _FRAMING_BYTES
        if self._bytes_left <= 0 or self._frames_left <= 0:
            self.flush()
            self._connection.write()

    def flush(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            self._send(batch.SerializeToString())
