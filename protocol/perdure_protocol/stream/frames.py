"""What both ends of a stream share."""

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
# With no bound, all that is in flight comes to travel as one batch, and each process idles while another has it.
_FULL_BATCH_FRAMES = 24
_FRAMING_BYTES = 64
_MAX_WAITING_BATCHES = 64
MAX_BATCH_BYTES = limits.MESSAGE_BYTES + 2 * _FULL_BATCH_BYTES


class WriteBuffer:
    """Frames waiting to be written. Whatever gathers during one write goes in the next."""

    def __init__(self) -> None:
        self._batches: deque[Batch] = deque()
        self._add_frame = Batch().frames.add
        self._room = 0
        self._filled = asyncio.Event()
        self._taken = asyncio.Event()

    @property
    def is_written(self) -> bool:
        return not self._filled.is_set()

    def add(self, id: int, body: bytes = b"", *, refusal: bool = False) -> Frame:
        if self._room <= 0 or not self._batches:
            self._batches.append(batch := Batch())
            self._add_frame, self._room = batch.frames.add, _FULL_BATCH_BYTES
            self._filled.set()
        # A refusal makes no work for the other end, and under overload most replies are refusals.
        self._room -= len(body) + (_FRAMING_BYTES if refusal else _FULL_BATCH_BYTES // _FULL_BATCH_FRAMES)
        return self._add_frame(id=id, body=body, failed=refusal)

    def add_heartbeat(self, next_within: float) -> None:
        self._batches.append(Batch(next_within=next_within))
        self._room = 0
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
