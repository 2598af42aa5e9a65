"""Signs the task tokens in responses, for one namespace, and verifies those in requests."""

import hashlib
import hmac
import secrets
from functools import cache
from typing import Any, NamedTuple

from google.protobuf.wrappers_pb2 import BytesValue

from perdure_cluster.keys import ROOT
from perdure_cluster.registry.documents import DocumentStore
from perdure_cluster.store.interface import Store
from perdure_protocol.errors import PermissionDenied

_MAC_BYTES = 16
# The tag of protobuf field 127, with length 16. A signed token therefore still parses as a TaskToken in History.
_FIELD = b"\xfa\x07\x10"
_TRAILER_BYTES = len(_FIELD) + _MAC_BYTES


class TokenFields(NamedTuple):
    """Where a message type holds task tokens. Derived from the schema, so a new call needs no change here."""

    has_token: bool
    # Each field's name, whether it is repeated, and the token fields of its type.
    nested: tuple[tuple[str, bool, "TokenFields"], ...]

    def holders(self, message: Any) -> list[Any]:
        found = [message] if self.has_token and message.task_token else []
        for name, repeated, inner in self.nested:
            if repeated:
                for each in getattr(message, name)[:]:
                    found += inner.holders(each)
            elif message.HasField(name):
                found += inner.holders(getattr(message, name))
        return found


@cache
def token_fields(descriptor: Any, depth: int = 4) -> TokenFields | None:
    nested = []
    for field in descriptor.fields:
        inner = token_fields(field.message_type, depth - 1) if depth and field.message_type else None
        if inner:
            nested.append((field.name, field.is_repeated, inner))
    has_token = "task_token" in descriptor.fields_by_name
    return TokenFields(has_token, tuple(nested)) if has_token or nested else None


class TaskTokenSigner:
    def __init__(self, key: bytes) -> None:
        self._keyed = hashlib.blake2b(key=key, digest_size=_MAC_BYTES)

    @classmethod
    async def load(cls, store: Store) -> "TaskTokenSigner":
        """The key is in the store, so that any Frontend accepts a token that another signed."""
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
