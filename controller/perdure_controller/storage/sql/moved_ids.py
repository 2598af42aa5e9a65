"""A Bloom filter for each shard, of the workflow ids that have a run in the database.

The filters are stored with the runs, so a new owner reads them in a time that does not grow with the runs. Each
transaction stores the hashes that it adds, and now and then the whole filter in their place.
"""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterable

from perdure_cluster.database.interface import Database, Execute, Insert, Row, SearchTimeout, Statement
from perdure_protocol.tuning import Tuning

# An id sets four bits of one 64-bit word. This table gives two of them for each twelve bits of its hash.
_TWO_BITS = [(1 << (number & 63)) | (1 << (number >> 6)) for number in range(4096)]
# With more of its bits set than this, a filter takes about one new id in thirty for a known one.
_CROWDED = 0.4
_IDS_PER_READ = 5000


class BloomFilter:
    __slots__ = ("_words",)

    def __init__(self, content: bytes) -> None:
        self._words = array("Q", content)

    def __bytes__(self) -> bytes:
        return self._words.tobytes()

    def __contains__(self, id_hash: int) -> bool:
        mask = _TWO_BITS[id_hash & 4095] | _TWO_BITS[(id_hash >> 12) & 4095]
        return self._words[(id_hash >> 24) % len(self._words)] & mask == mask

    def add(self, id_hashes: Iterable[int]) -> None:
        words = self._words
        for each in id_hashes:
            words[(each >> 24) % len(words)] |= _TWO_BITS[each & 4095] | _TWO_BITS[(each >> 12) & 4095]

    @property
    def is_crowded(self) -> bool:
        return int.from_bytes(bytes(self)).bit_count() > _CROWDED * 64 * len(self._words)


def hash_id(namespace: str, workflow_id: str) -> int:
    return int.from_bytes(hashlib.blake2s(f"{namespace}/{workflow_id}".encode(), digest_size=8).digest())


class MovedIds:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        # The shards whose ids are known. None stands for an empty filter, which saves its memory.
        self._filters: dict[int, BloomFilter | None] = {}
        # How many hashes each shard has stored since its filter.
        self._loose_hashes: dict[int, int] = defaultdict(int)
        # The filters that are being made again, which must also get the ids that are added meanwhile.
        self.rebuilding: dict[int, BloomFilter] = {}

    def knows(self, shard: int) -> bool:
        return shard in self._filters

    def may_hold(self, shard: int, id_hash: int) -> bool:
        """False only if the database certainly has no run of this id."""
        if shard not in self._filters:
            return True
        known = self._filters[shard]
        return known is not None and id_hash in known

    def crowded_shards(self) -> list[int]:
        return [shard for shard, known in self._filters.items() if known and known.is_crowded]

    def new_filter(self) -> BloomFilter:
        return BloomFilter(bytes(8 * max(self._tuning.known_id_bits // self._tuning.shards // 64, 1)))

    def load(self, shard: int, stored: list[Row]) -> None:
        """Takes the shard's rows of `moved_ids`, each a filter or some hashes."""
        known = None
        hashes = array("Q", b"".join(each for _, each in stored if each))
        if stored:
            content = next((each for each, _ in stored if each), None)
            known = BloomFilter(content) if content else self.new_filter()
            known.add(hashes)
        self._filters[shard], self._loose_hashes[shard] = known, len(hashes)

    def forget(self, shard: int) -> None:
        self._filters.pop(shard, None)

    def add(self, by_shard: dict[int, list[int]]) -> list[Statement]:
        """Adds the hashes in memory at once, since a write may be applied even if it fails."""
        rows: list[Row] = []
        whole: dict[int, BloomFilter] = {}
        for shard, hashes in by_shard.items():
            known = self._filters[shard] = self._filters[shard] or self.new_filter()
            known.add(hashes)
            if shard in self.rebuilding:
                self.rebuilding[shard].add(hashes)
            self._loose_hashes[shard] += len(hashes)
            if self._loose_hashes[shard] < self._tuning.loose_id_hashes:
                rows.append((shard, None, array("Q", hashes).tobytes()))
            else:
                self._loose_hashes[shard] = 0
                whole[shard] = known
        statements = replace_stored(whole) if whole else []
        return [*statements, Insert("moved_ids", rows)] if rows else statements

    def replace(self, filters: dict[int, BloomFilter]) -> None:
        self._filters.update(filters)


def replace_stored(filters: dict[int, BloomFilter]) -> list[Statement]:
    return [
        Execute("DELETE FROM moved_ids WHERE shard IN ?", [list(filters)]),
        Insert("moved_ids", [(shard, bytes(each), None) for shard, each in filters.items()]),
    ]


async def has_too_many_ids(database: Database, tuning: Tuning) -> bool:
    """Whether new filters would soon be as crowded as the old."""
    limit = tuning.known_id_capacity * 3 // 4
    try:
        return bool(await database.search("SELECT 1 FROM runs LIMIT 1 OFFSET ?", [limit]))
    except SearchTimeout:
        return True


async def fill_from_runs(database: Database, filters: dict[int, BloomFilter], tuning: Tuning) -> None:
    query = "SELECT WorkflowId, namespace FROM runs WHERE (WorkflowId, namespace) > (?, ?) ORDER BY 1, 2 LIMIT ?"
    after: Row = (b"", b"")
    while page := await database.read(query, *after, _IDS_PER_READ):
        for workflow_id, namespace in page:
            name = namespace.decode(), workflow_id.decode()
            if known := filters.get(tuning.shard_of(*name)):
                known.add([hash_id(*name)])
        after = page[-1]
