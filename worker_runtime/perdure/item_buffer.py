"""Holds the items that have been published, until they are sent."""

from collections import deque

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from temporalio.api.common.v1 import Payload

from perdure_protocol.proto.items_pb2 import ItemBatch

# No item takes more than this in a request, besides its payload and its stream's name.
_FRAMING_BYTES = 16


class ItemBuffer:
    def __init__(self) -> None:
        # Serialized, since a small message takes ten times the memory of its bytes.
        self._items: deque[tuple[str, bytes]] = deque()
        self.size = 0

    def add(self, stream: str, payload: Payload) -> None:
        encoded = payload.SerializeToString()
        self._items.append((stream, encoded))
        self.size += _size(stream, encoded)

    def move(self, into: RepeatedCompositeFieldContainer[ItemBatch], enough_bytes: int) -> int:
        """Moves the oldest items until they reach this size, and counts them."""
        size_left, count, last_stream = self.size - enough_bytes, 0, None
        while self._items and self.size > size_left:
            stream, encoded = self._items.popleft()
            if stream != last_stream:
                payloads, last_stream = into.add(stream=stream).values.payloads, stream
            payloads.add().MergeFromString(encoded)
            self.size -= _size(stream, encoded)
            count += 1
        return count


def _size(stream: str, encoded: bytes) -> int:
    return len(stream.encode()) + len(encoded) + _FRAMING_BYTES
