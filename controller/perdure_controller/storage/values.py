"""Records as stored values. One that is too large for a transaction is staged in chunks, then published.

The first byte of a value says what follows.
"""

from dataclasses import dataclass, field

from perdure_cluster.reader import BatchedReader
from perdure_cluster.store import Delete, Put, Write, under
from perdure_controller.storage.layout import CHUNKS, STAGED, RunKeys
from perdure_protocol.limits import MIB
from perdure_protocol.proto.records_pb2 import Chunked, Record

_RECORD = b"\x01"
_CHUNKED = b"\x02"

_CHUNK_BYTES = MIB
_INLINE_BYTES = MIB // 2


@dataclass(slots=True)
class Writes:
    """What one workflow adds to a transaction, and the transactions that must come first."""

    epoch: str
    published: list[Write] = field(default_factory=list)
    staged: list[list[Write]] = field(default_factory=list)
    size: int = 0

    def put(self, key: bytes, value: bytes) -> None:
        self.published.append(Put(key, value))
        self.size += len(key) + len(value) + 16

    def delete(self, key: bytes, end: bytes = b"") -> None:
        self.published.append(Delete(key, end))
        self.size += len(key) + len(end) + 16

    def put_record(self, keys: RunKeys, name: bytes, body: bytes) -> None:
        if self.size + len(body) <= _INLINE_BYTES:
            self.put(keys.prefix + name, _RECORD + body)
            return
        epoch = self.epoch.encode()
        prefix = b"%b%b%b/%b/" % (keys.prefix, CHUNKS, name, epoch)
        # The marker outlives a crash before the publishing write, and leads the next owner to the chunks.
        marker = b"%b%b%b/%b/%b" % (keys.shard, STAGED, epoch, keys.path, name)
        starts = range(0, len(body), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self.staged.append(
                [Put(marker, prefix), Put(prefix + b"%06d" % number, body[start : start + _CHUNK_BYTES])]
            )
        self.put(keys.prefix + name, _CHUNKED + Chunked(prefix=prefix, count=len(starts)).SerializeToString())
        self.delete(marker)


async def read_record(reader: BatchedReader, value: bytes) -> tuple[Record, int]:
    """The record in a value, and its size."""
    kind, body = value[:1], value[1:]
    if kind == _CHUNKED:
        chunked = Chunked.FromString(body)
        (page,) = await reader.read(under(chunked.prefix, chunked.count))
        if len(page.items) != chunked.count:
            raise ValueError(f"Chunks are missing under {chunked.prefix!r}")
        body = b"".join(item.value for item in page.items)
    elif kind != _RECORD:
        raise ValueError(f"A stored value is of the unknown kind {kind!r}")
    return Record.FromString(body), len(body)
