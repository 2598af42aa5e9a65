"""A chain of signatures over a run's records, so that whoever can write to the store cannot rewrite a history."""

import hashlib
import hmac
from pathlib import Path

from google.protobuf.message import DecodeError

from perdure_controller.machine.record_format import Record
from perdure_protocol.errors import FailedPrecondition
from perdure_protocol.proto.records_pb2 import Envelope, Signature

_MIN_KEY_BYTES = 32
_MAC_BYTES = 32
_ID_BYTES = 8


class CorruptHistory(FailedPrecondition):
    """A run's records are missing, unreadable or forged. Nothing more is written to the run, to keep the evidence."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The run is stopped, because its stored history cannot be trusted: {reason}")
        self.reason = reason


class Signer:
    """HMAC-SHA256. Each file in the directory is a key. The last by name signs, and all of them verify."""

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
                if len(key) < _MIN_KEY_BYTES:
                    raise FailedPrecondition(f"The signing key {path} must have at least {_MIN_KEY_BYTES} bytes.")
                keys[hmac.digest(key, b"key id", hashlib.sha256)[:_ID_BYTES]] = key
        if not keys:
            raise FailedPrecondition(f"There is no signing key in {self._directory}.")
        self._keys = keys

    async def reload_keys(self) -> None:
        self.reload()

    def sign(self, subject: bytes, previous: bytes, body: bytes) -> Signature:
        id = next(reversed(self._keys))
        return Signature(key_id=id, previous=previous, mac=_mac(self._keys[id], subject, previous, body))

    def verify(self, subject: bytes, version: int, signature: Signature, body: bytes) -> None:
        if signature.key_id not in self._keys:
            # Another host may have seen a new key first.
            self.reload()
        if signature.key_id not in self._keys:
            raise CorruptHistory(f"record {version} is signed with a key that is not in {self._directory}.")
        expected = _mac(self._keys[signature.key_id], subject, signature.previous, body.removesuffix(_field(signature)))
        if not hmac.compare_digest(expected, signature.mac):
            raise CorruptHistory(f"record {version} does not match its signature.")


class SignatureChain:
    """Signs and verifies one run's records. Each signature covers that of the last record with events, a link."""

    __slots__ = ("_link", "_path", "_signer", "signed", "unsigned")

    def __init__(self, signer: Signer | None, run_path: bytes) -> None:
        self.signed = self.unsigned = 0
        self._signer = signer
        self._path = run_path
        # None until a record has been seen, since reading may begin anywhere.
        self._link: bytes | None = None

    def sign(self, body: bytes, is_link: bool) -> bytes:
        if self._signer is None:
            return body
        signature = self._signer.sign(self._path, self._link or b"", body)
        if is_link:
            self._link = signature.mac
        return body + _field(signature)

    def tip(self, version: int) -> bytes | None:
        """The last record's version, signed. The chain alone would not show that records were cut from its end."""
        if self._signer is None:
            return None
        body = Envelope(version=version).SerializeToString()
        return body + _field(self._signer.sign(self._path + b"/tip", b"", body))

    def follow(self, record: Record, body: bytes) -> None:
        signature = record.signature
        if signature is None:
            if self._signer and (self.signed or not self._signer.accept_unsigned):
                raise CorruptHistory(
                    f"record {record.version} is not signed. If it is older than the keys, give --accept-unsigned."
                )
            self.unsigned += 1
            self._link = b""
            return
        if self._signer is None:
            raise CorruptHistory("it is signed, and this server has no keys. Give it --signing-keys.")
        self._signer.verify(self._path, record.version, signature, body)
        if self._link not in (None, signature.previous):
            raise CorruptHistory(f"record {record.version} does not follow the one before it.")
        self.signed += 1
        self._link = signature.mac if record.has_events else signature.previous

    def check_tip(self, value: bytes | None, version: int) -> None:
        if self._signer is None or not (self.signed or value):
            return
        try:
            tip = Envelope.FromString(value or b"")
        except DecodeError:
            tip = Envelope()
        if tip.version != version or not value:
            raise CorruptHistory("its last record is missing.")
        self._signer.verify(self._path + b"/tip", version, tip.signature, value)


def _mac(key: bytes, subject: bytes, previous: bytes, body: bytes) -> bytes:
    return hmac.digest(key, b"%b\0%b%b" % (subject, previous.ljust(_MAC_BYTES, b"\0"), body), hashlib.sha256)


def _field(signature: Signature) -> bytes:
    return Envelope(signature=signature).SerializeToString()
