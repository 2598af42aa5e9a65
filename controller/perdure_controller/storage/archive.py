"""Object storage for what should not fill etcd: runs past their retention, and large records."""

from perdure_protocol.object_store import ObjectStore

# A key under the prefix of a run whose purge has begun to delete its records from the archive.
HALF_PURGED = b"half-purged"


class Archive(ObjectStore):
    def __init__(self, location: str) -> None:
        super().__init__(location, "archive")
