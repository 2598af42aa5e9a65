"""Gathers concurrent look-ups into one round trip."""

import asyncio

from perdure_cluster.database.interface import Database
from perdure_protocol.util.background import Background

_Key = tuple[bytes, ...]


class BatchedQuery:
    """The query finds at most one row, whose columns are its parameters and then the value."""

    def __init__(self, database: Database, sql: str) -> None:
        self._database = database
        self._sql = sql
        self._unsent: list[tuple[_Key, asyncio.Future[bytes | None]]] = []
        self._background = Background()

    async def get(self, *key: bytes) -> bytes | None:
        if not self._unsent:
            self._background.spawn(self._send())
        answer: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
        self._unsent.append((key, answer))
        return await answer

    async def _send(self) -> None:
        asked, self._unsent = self._unsent, []
        try:
            rows = await self._database.read_each(self._sql, [key for key, _ in asked])
            found = {tuple(row[:-1]): row[-1] for row in rows}
            for key, answer in asked:
                if not answer.done():
                    answer.set_result(found.get(key))
        except Exception as error:
            for _, answer in asked:
                if not answer.done():
                    answer.set_exception(error)
        finally:
            for _, answer in asked:
                answer.cancel()
