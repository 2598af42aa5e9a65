"""Signs task tokens as they leave, for one namespace, and checks them as they come back."""

import hashlib
import hmac
import secrets
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from google.protobuf.wrappers_pb2 import BytesValue

from perdure_cluster.keys import ROOT
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Store
from perdure_protocol.errors import PermissionDenied

_MAC_BYTES = 16
# Field 127 of 16 bytes: a signed token is still a TaskToken, so History reads it as it is.
_FIELD = b"\xfa\x07\x10"
_TRAILER_BYTES = len(_FIELD) + _MAC_BYTES


class TokenFields(NamedTuple):
    """Where a type of message holds task tokens. It is read from the schema, so a new call is covered as it is."""

    here: bool
    inside: tuple[tuple[str, bool, "TokenFields"], ...]

    def holders(self, message: Any) -> Iterator[Any]:
        if self.here and message.task_token:
            yield message
        for name, repeated, places in self.inside:
            if repeated:
                for each in getattr(message, name):
                    yield from places.holders(each)
            elif message.HasField(name):
                yield from places.holders(getattr(message, name))


@cache
def token_fields(descriptor: Any, depth: int = 4) -> TokenFields | None:
    inside = tuple(
        (field.name, field.is_repeated, places)
        for field in descriptor.fields
        if depth and field.message_type and (places := token_fields(field.message_type, depth - 1))
    )
    here = "task_token" in descriptor.fields_by_name
    return TokenFields(here, inside) if here or inside else None


class TaskTokenSigner:
    def __init__(self, key: bytes) -> None:
        self._keyed = hashlib.blake2b(key=key, digest_size=_MAC_BYTES)

    @classmethod
    async def load(cls, store: Store) -> "TaskTokenSigner":
        """The key is in the store, so that any Frontend takes any worker's answer."""
        new = BytesValue(value=secrets.token_bytes(32))
        key = await DocumentStore(store, ROOT + b"keys/", BytesValue).update(
            "task-tokens", change=lambda old: old or new
        )
        assert key
        return cls(key.value)

    def sign(self, namespace: str, token: bytes) -> bytes:
        mac = self._keyed.copy()
        mac.update(b"%d:%s%s" % (len(token), token, namespace.encode()))
        return token + _FIELD + mac.digest()

    def verify(self, namespace: str, signed: bytes) -> None:
        if not hmac.compare_digest(self.sign(namespace, signed[:-_TRAILER_BYTES]), signed):
            raise PermissionDenied("The task token is not one that this server issued in this namespace.")
