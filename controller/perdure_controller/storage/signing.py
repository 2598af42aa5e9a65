"""A chain of signatures over a run's records, so that whoever can write to the store cannot rewrite a history."""

import hashlib
import hmac
from pathlib import Path

from perdure_protocol.errors import FailedPrecondition
from perdure_protocol.proto.records_pb2 import Record, Signature

_SHORTEST_KEY_BYTES = 32
_MAC_BYTES = 32
_ID_BYTES = 8


class Tampered(FailedPrecondition):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The run's history fails its signature check, so the run is stopped: {reason}")


class Signer:
    """HMAC-SHA256. Of the files in the directory, the last by name signs, and any may have signed."""

    def __init__(self, directory: Path, *, accept_unsigned: bool = False) -> None:
        self.accept_unsigned = accept_unsigned
        self._directory = directory
        self._keys: dict[bytes, bytes] = {}
        self.reload()

    def reload(self) -> None:
        keys = {}
        for path in sorted(self._directory.iterdir()):
            # Kubernetes keeps its own entries, which begin with dots, in a mounted Secret.
            if not path.name.startswith("."):
                key = path.read_bytes().strip()
                if len(key) < _SHORTEST_KEY_BYTES:
                    raise FailedPrecondition(f"The signing key {path} must have at least {_SHORTEST_KEY_BYTES} bytes.")
                keys[hmac.digest(key, b"key id", hashlib.sha256)[:_ID_BYTES]] = key
        if not keys:
            raise FailedPrecondition(f"There is no signing key in {self._directory}.")
        self._keys = keys

    def sign(self, run_path: bytes, previous: bytes, body: bytes) -> tuple[bytes, bytes]:
        """The record with its signature as a last field, and the link for the next record."""
        id = next(reversed(self._keys))
        signature = Signature(key_id=id, previous=previous, mac=_mac(self._keys[id], run_path, previous, body))
        return body + _field(signature), signature.mac

    def verify(self, run_path: bytes, record: Record, body: bytes) -> None:
        signature = record.signature
        if signature.key_id not in self._keys:
            # Another host may have seen a new key first.
            self.reload()
        if signature.key_id not in self._keys:
            raise Tampered(f"record {record.version} is signed with a key that is not in {self._directory}.")
        expected = _mac(
            self._keys[signature.key_id], run_path, signature.previous, body.removesuffix(_field(signature))
        )
        if not hmac.compare_digest(expected, signature.mac):
            raise Tampered(f"record {record.version} has been changed.")


def _mac(key: bytes, run_path: bytes, previous: bytes, body: bytes) -> bytes:
    return hmac.digest(key, b"%b\0%b%b" % (run_path, previous.ljust(_MAC_BYTES, b"\0"), body), hashlib.sha256)


def _field(signature: Signature) -> bytes:
    return Record(signature=signature).SerializeToString()
