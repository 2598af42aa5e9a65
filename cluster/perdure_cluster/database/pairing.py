"""Pairs a store with one database for good, since either alone would lose runs and give out used workflow ids."""

import contextlib
from collections.abc import Callable

from perdure_cluster.database import schema
from perdure_cluster.database.interface import Database, DatabaseUnavailable, Execute
from perdure_cluster.keys import ROOT
from perdure_cluster.store.interface import Guard, GuardFailed, Put, Range, Store
from perdure_protocol.errors import FailedPrecondition, ResourceExhausted

# Holds the id of the store's database.
PAIRING_KEY = ROOT + b"database"
UNPAIRED = Guard(PAIRING_KEY, 0)

# Advertised among the roles of each host that has the database. No run moves while a History host lacks it.
DATABASE_ROLE = "database"


async def check_unpaired(store: Store) -> None:
    """For a host that has no database."""
    if await _paired_id(store):
        raise FailedPrecondition(
            "This store keeps its finished runs in a database, and the server was started without one. "
            "Give it the same --database as before."
        )


async def pair(store: Store, database: Database, new_id: Callable[[], str]) -> None:
    """Pairs the two if both are new to it, and otherwise refuses any but the store's own database. Idempotent.

    A store that is paired already starts while its database is down. `check_pair` is then called before it is used.
    """
    if await _paired_id(store):
        with contextlib.suppress(DatabaseUnavailable):
            await check_pair(store, database)
        return
    try:
        await database.create_tables()
        add = "INSERT INTO installation SELECT ?, ?, FALSE WHERE NOT EXISTS (SELECT 1 FROM installation)"
        await database.write([Execute(f"{add} ON CONFLICT DO NOTHING", [schema.VERSION, new_id()])])
        ((id, in_use),) = await database.read("SELECT id, in_use FROM installation")
    except DatabaseUnavailable as error:
        raise FailedPrecondition(f"{error.message} It must be up the first time that a store uses it.") from None
    if not in_use:
        try:
            await store.commit([Put(PAIRING_KEY, id.encode())], [UNPAIRED])
        except GuardFailed:
            pass
        except ResourceExhausted as error:
            raise FailedPrecondition(f"The store has no room to record its database: {error.message}") from None
    await check_pair(store, database)


async def check_pair(store: Store, database: Database) -> None:
    wanted = await _paired_id(store)
    if not wanted:
        raise FailedPrecondition(
            "The database holds the runs of another store. Give this server an empty database, or that store."
        )
    found = []
    if await database.has_tables():
        found = list(await database.read("SELECT id, version, in_use FROM installation"))
    if not found or found[0][0] != wanted:
        raise FailedPrecondition(
            f"This store keeps its finished runs in the database with the id {wanted}, and the server was given "
            f"{'another' if found else 'an empty'} one. Give it that database, or restore it from a backup."
        )
    ((_, version, in_use),) = found
    if version > schema.VERSION:
        raise FailedPrecondition(
            f"The database's tables are of version {version}, and this version of Perdure reads up to "
            f"{schema.VERSION}. Upgrade Perdure."
        )
    if not in_use:
        await database.write([Execute("UPDATE installation SET in_use = TRUE")])


async def _paired_id(store: Store) -> str:
    (page,) = await store.read([Range(PAIRING_KEY)])
    return page.items[0].value.decode(errors="replace") if page.items else ""
