"""The store on SQLite, for one process."""

from perdure_cluster.store.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
