"""A codec for authenticated encryption, with key rotation. It works in Temporal's SDK too."""

import os
from collections.abc import Mapping, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec

from perdure.codecs.codec import ENCRYPTED, CodecError

_KEY_ID = "encryption-key-id"
_KEY_BYTES = 32
_NONCE_BYTES = 12


class EncryptionCodec(PayloadCodec):
    """AES-256-GCM. `keys` maps ids to keys of 32 bytes. The first encrypts, and each decrypts what it encrypted."""

    encrypts = True

    def __init__(self, keys: Mapping[str, bytes]) -> None:
        if not keys:
            raise ValueError("An EncryptionCodec needs at least one key.")
        for id, key in keys.items():
            if not isinstance(key, bytes) or len(key) != _KEY_BYTES:
                raise ValueError(f"The key {id} must be {_KEY_BYTES} random bytes. Decode it first if it is text.")
        self._ciphers = {id.encode(): AESGCM(key) for id, key in keys.items()}
        self._current = next(iter(self._ciphers))

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [self._encrypt(payload) for payload in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        """Other payloads pass as they are, so that runs from before encryption was turned on go on."""
        return [self._decrypt(each) if each.metadata.get("encoding") == ENCRYPTED else each for each in payloads]

    def _encrypt(self, payload: Payload) -> Payload:
        nonce = os.urandom(_NONCE_BYTES)
        sealed = nonce + self._ciphers[self._current].encrypt(nonce, payload.SerializeToString(), None)
        return Payload(metadata={"encoding": ENCRYPTED, _KEY_ID: self._current}, data=sealed)

    def _decrypt(self, payload: Payload) -> Payload:
        id, data = payload.metadata.get(_KEY_ID, b""), memoryview(payload.data)
        name = id[:100].decode(errors="replace")
        if id not in self._ciphers:
            known = b", ".join(self._ciphers).decode()
            raise CodecError(f"It was encrypted with the key {name}, which is missing. The codec has: {known}.")
        try:
            return Payload.FromString(self._ciphers[id].decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None))
        except (InvalidTag, ValueError):
            raise CodecError(f"It has been altered, or was encrypted with another key named {name}.") from None
