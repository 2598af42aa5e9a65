"""Fences the database: a shard's rows are written only under the token of its latest claim.

A host stores a new token, and then checks that it still owns the shard in the store. So a host that has lost the shard
can spoil its owner's token, which is then claimed again, but never gets one that it may use. A write that fails is
followed by a new claim too, so that it cannot be applied later.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from perdure_cluster.database.interface import Database, DatabaseUnavailable, ExecuteEach, Require, Row, Statement
from perdure_cluster.database.pairing import check_pair
from perdure_cluster.ownership.shards import ShardOwnership
from perdure_cluster.store.interface import Store
from perdure_controller.storage.sql.moved_ids import MovedIds
from perdure_protocol.errors import CallError, Moved, Unavailable
from perdure_protocol.util.backoff import Backoff

log = logging.getLogger(__name__)

_CLAIM = "INSERT INTO shards VALUES (?, ?) ON CONFLICT (shard) DO UPDATE SET token = excluded.token"

Tokens = Mapping[int, str]


class ShardClaims:
    def __init__(
        self,
        database: Database,
        store: Store,
        ownership: ShardOwnership,
        ids: MovedIds,
        new_id: Callable[[], str],
        after_claim: Callable[[list[int]], None],
    ) -> None:
        self.tokens: dict[int, str] = {}
        self._database = database
        self._store = store
        self._ownership = ownership
        self._ids = ids
        self._new_id = new_id
        self._after_claim = after_claim
        # Each owned shard, with an object that tells one spell of ownership from the next.
        self._owned: dict[int, object] = {}
        self._failure = ""
        self._work = asyncio.Event()
        self._attempt_ended = asyncio.Event()

    @property
    def owned(self) -> Iterable[int]:
        return self._owned

    @property
    def is_available(self) -> bool:
        """False from a failed write or claim until the next claim succeeds."""
        return not self._failure

    def gained(self, shards: Iterable[int]) -> None:
        self._owned.update({shard: object() for shard in shards})
        self._work.set()

    def lost(self, shards: Iterable[int]) -> None:
        for shard in shards:
            del self._owned[shard]
            self.tokens.pop(shard, None)
            self._ids.forget(shard)

    async def wait_for(self, shard: int) -> None:
        """Returns once the shard has a token. It waits for a claim that is under way, but not through an outage."""
        while shard not in self.tokens:
            if shard not in self._owned:
                raise Moved(f"This host does not hold shard {shard}.")
            if self._failure:
                raise Unavailable(self._failure)
            await self._attempt_ended.wait()

    def tokens_of(self, shards: Iterable[int]) -> Tokens:
        """Take them when deciding what to write. The write then fails if a shard has changed hands since."""
        try:
            return {shard: self.tokens[shard] for shard in shards}
        except KeyError:
            raise Unavailable(self._failure or "The shard is being claimed in the database.") from None

    def check(self, tokens: Tokens) -> None:
        if self.tokens_of(tokens) != tokens:
            raise Unavailable("The shard was claimed again in the database.")

    async def write(self, tokens: Tokens, statements: Sequence[Statement]) -> None:
        parameters = [list(tokens), list(dict.fromkeys(tokens.values()))]
        fence = Require("SELECT shard FROM shards WHERE shard IN ? AND token IN ?", parameters, len(tokens))
        try:
            await self._database.write([fence, *statements])
        except BaseException as error:
            if isinstance(error, DatabaseUnavailable):
                self._fail(error)
                self._work.set()
            self.give_up(tokens)
            raise

    def give_up(self, tokens: Tokens) -> None:
        """Has these shards claimed again."""
        for shard, token in tokens.items():
            if self.tokens.get(shard) == token:
                del self.tokens[shard]
                self._work.set()

    async def run(self) -> None:
        backoff = Backoff(0.05, 1)
        while True:
            await self._work.wait()
            try:
                await self._claim()
            except CallError as error:
                self._fail(error)
            else:
                if self._failure:
                    log.info("The database is available again")
                self._failure = ""
                backoff.reset()
            finally:
                self._attempt_ended.set()
                self._attempt_ended.clear()
            if self._failure:
                await backoff.sleep()
            elif len(self.tokens) == len(self._owned):
                self._work.clear()

    def _fail(self, error: CallError) -> None:
        if not self._failure and isinstance(error, DatabaseUnavailable):
            log.warning("%s Finished runs wait in the store.", error.message)
        self._failure = error.message

    async def _claim(self) -> None:
        wanted = {shard: spell for shard, spell in self._owned.items() if shard not in self.tokens}
        if not wanted:
            return
        await check_pair(self._store, self._database)
        token = self._new_id()
        await self._database.write([ExecuteEach(_CLAIM, [(shard, token) for shard in sorted(wanted)])])
        stored: dict[int, list[Row]] = defaultdict(list)
        if unknown := [shard for shard in wanted if not self._ids.knows(shard)]:
            query = "SELECT shard, bloom_filter, hashes FROM moved_ids WHERE shard IN ?"
            for shard, *row in await self._database.read(query, unknown):
                stored[shard].append(row)
        async with self._ownership.lock:
            await self._ownership.commit([])
        claimed = [shard for shard, spell in wanted.items() if self._owned.get(shard) is spell]
        for shard in claimed:
            if not self._ids.knows(shard):
                self._ids.load(shard, stored[shard])
            self.tokens[shard] = token
        self._after_claim(claimed)
