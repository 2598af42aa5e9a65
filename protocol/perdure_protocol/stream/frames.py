"""The write buffer that packs frames into batches, which both ends of a stream use."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Literal

from perdure_protocol import limits
from perdure_protocol.proto.stream_pb2 import Batch, Frame

Service = Literal["Frontend", "History", "Matching"]

# A frame with this call holds the bearer token for the frames after it, and gets no reply.
PRESENT_TOKEN = "PresentToken"

_FULL_BATCH_BYTES = limits.MIB
# With no bound, all calls in flight converge into one batch, and each process idles while another handles it.
_FULL_BATCH_FRAMES = 24
_FRAMING_BYTES = 64
_MAX_WAITING_BATCHES = 64
MAX_BATCH_BYTES = limits.MESSAGE_BYTES + 2 * _FULL_BATCH_BYTES


class WriteBuffer:
    """Frames waiting to be written. Whatever gathers during one write goes in the next."""

    def __init__(self) -> None:
        self._batches: deque[Batch] = deque()
        self._add_frame = Batch().frames.add
        # What the last batch can still take.
        self._bytes_left = self._frames_left = 0
        self._filled = asyncio.Event()
        self._taken = asyncio.Event()

    @property
    def is_written(self) -> bool:
        return not self._filled.is_set()

    def add(self, id: int, body: bytes = b"", *, refusal: bool = False) -> Frame:
        if self._bytes_left <= 0 or self._frames_left <= 0 or not self._batches:
            batch = Batch()
            self._batches.append(batch)
            self._add_frame = batch.frames.add
            self._bytes_left, self._frames_left = _FULL_BATCH_BYTES, _FULL_BATCH_FRAMES
            self._filled.set()
        self._bytes_left -= len(body) + _FRAMING_BYTES
        # A refusal makes no work for the other end, and under overload most replies are refusals.
        if not refusal:
            self._frames_left -= 1
        return self._add_frame(id=id, body=body, failed=refusal)

    def add_heartbeat(self, next_within: float) -> None:
        self._batches.append(Batch(next_within=next_within))
        self._frames_left = 0
        self._filled.set()

    async def wait_for_room(self) -> None:
        while len(self._batches) > _MAX_WAITING_BATCHES:
            self._taken.clear()
            await self._taken.wait()

    async def drain_into(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            await self._filled.wait()
            while self._batches:
                await write(self._batches.popleft().SerializeToString())
                self._taken.set()
            self._filled.clear()
