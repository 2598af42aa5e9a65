"""With a database, History keeps the rows that lists are served from, and Frontend only reads them."""

from collections.abc import Awaitable, Callable

from perdure_cluster.database import pairing
from perdure_cluster.database.interface import Database
from perdure_cluster.store.interface import Store


class DatabaseListing:
    def __init__(self, store: Store, database: Database, list_local_runs: Callable[[], Awaitable[None]]) -> None:
        """`list_local_runs` has the History in this process, if there is one, write what lists still lack."""
        self.database = database
        self._store = store
        self._list_local_runs = list_local_runs
        self._is_checked = False

    async def check_pair(self) -> None:
        if not self._is_checked:
            await pairing.check_pair(self._store, self.database)
            self._is_checked = True

    async def catch_up(self) -> None:
        await self.check_pair()
        await self._list_local_runs()
