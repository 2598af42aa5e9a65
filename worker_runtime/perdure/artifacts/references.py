"""A reference to stored data, which names its digest, so that a reader gets what was written or an error."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Literal

from pydantic import Field

from perdure_model.base import Model
from perdure_protocol import digests
from perdure_protocol.object_store import ObjectStore

# The folder, in a namespace's storage, of what steps keep for good under a key of their own.
KEPT_FOLDER = "kept"

Kind = Literal["file", "executable", "directory"]


class ArtifactError(Exception):
    """An expected failure, whose message is for the user."""


class Reference(Model):
    # A definition can write a reference by hand, so this pattern keeps it among its own namespace's artifacts.
    key: str = Field(pattern=r"^runs/[0-9a-f-]{36}/artifacts(/[A-Za-z0-9_-]{1,63}){1,3}$")
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    size: int = Field(ge=0)
    # A directory is stored as a tar archive.
    type: Kind

    @property
    def run_id(self) -> str:
        """The run that wrote it."""
        return self.key.split("/")[1]


class Upload(digests.DigestWriter):
    def __init__(self, key: str, write: Callable[[bytes], object]) -> None:
        super().__init__(write)
        self._key = key

    def reference(self, kind: Kind) -> Reference:
        return Reference(key=self._key, sha256=self.sha256, size=self.size, type=kind)


@contextlib.contextmanager
def upload(store: ObjectStore, key: str) -> Iterator[Upload]:
    with store.write_blocking(key) as write:
        yield Upload(key, write)


def download(store: ObjectStore, reference: Reference) -> Iterator[bytes]:
    """The data in chunks. The digest is checked after the last, so read to the end before trusting any."""
    try:
        yield from checked(store.read_blocking(reference.key), reference.sha256)
    except FileNotFoundError:
        raise ArtifactError("it is no longer in the storage; an artifact expires with its run") from None


def checked(chunks: Iterator[bytes], sha256: str | None) -> Iterator[bytes]:
    try:
        yield from chunks if sha256 is None else digests.checked(chunks, sha256)
    except digests.WrongDigest as error:
        raise ArtifactError(str(error)) from None
