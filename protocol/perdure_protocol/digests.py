"""Takes the digest of an object as it is written, and checks it as it is read."""

import hashlib
from collections.abc import Callable, Iterator


class WrongDigest(Exception):
    """The data is not what was written."""


class DigestWriter:
    """A file to write to. It keeps the digest and the size of what passes through."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._digest = hashlib.sha256()
        self.size = 0

    def write(self, data: bytes) -> int:
        self._digest.update(data)
        self.size += len(data)
        self._write(data)
        return len(data)

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()


def checked(chunks: Iterator[bytes], sha256: str) -> Iterator[bytes]:
    """Raises WrongDigest after the last chunk, so read to the end before trusting any."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != sha256:
        raise WrongDigest(f"its SHA-256 digest is {digest.hexdigest()}, and should be {sha256 or 'empty':.64}")
