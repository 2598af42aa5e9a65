"""Object storage for what should not fill etcd: runs past their retention, and large records."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import LocalStore, MemoryStore, from_url

from perdure_protocol.errors import FailedPrecondition, Unavailable

# A key under the prefix of a run whose purge has begun to delete its records from the archive.
HALF_PURGED = b"half-purged"


class Archive:
    """`location` is a directory, or a URL such as s3://bucket/prefix, with credentials in the usual variables."""

    def __init__(self, location: str) -> None:
        try:
            self._directory = directory = _directory_of(location)
            self._store = LocalStore(directory, mkdir=True, automatic_cleanup=True) if directory else from_url(location)
        except (BaseError, ValueError) as error:
            raise FailedPrecondition(f"Cannot use the archive {location}: {_first_line(error)}") from None
        if isinstance(self._store, MemoryStore):
            raise FailedPrecondition(f"Cannot use the archive {location}: it would be lost when the server stops.")

    async def put(self, name: str, content: bytes) -> None:
        with _as_unavailable():
            await obstore.put_async(self._store, name, content)
            if self._directory:
                await asyncio.to_thread(_fsync, self._directory, Path(name))

    async def get(self, name: str) -> bytes | None:
        with _as_unavailable(), contextlib.suppress(FileNotFoundError):
            return bytes(await (await obstore.get_async(self._store, name)).bytes_async())
        return None

    async def names(self, folder: str) -> list[str]:
        with _as_unavailable():
            return sorted(found["path"] for found in await obstore.list(self._store, folder).collect_async())

    async def delete(self, names: list[str]) -> None:
        for name in names:
            with _as_unavailable(), contextlib.suppress(FileNotFoundError):
                await obstore.delete_async(self._store, name)


def _directory_of(location: str) -> Path | None:
    if "://" not in location:
        return Path(location).absolute()
    url = urlsplit(location)
    return Path(unquote(url.path)) if url.scheme == "file" and url.netloc in ("", "localhost") else None


def _fsync(directory: Path, name: Path) -> None:
    """obstore does not fsync, and etcd is about to keep only a reference to this file."""
    for each in (name, *name.parents):
        descriptor = os.open(directory / each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        raise Unavailable(f"The archive failed: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
