"""A reference to a stored value, and the places in a message that may hold one."""

import contextlib
from collections.abc import Iterator
from typing import Self

from google.protobuf.message import Message
from pydantic import BaseModel, Field, ValidationError
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.failure.v1 import Failure

from perdure.codecs.codec import CodecError
from perdure.codecs.fields import parts_of
from perdure_protocol.large_values import REFERENCE, is_reference

# Protobuf cannot parse a message of 2 GiB.
MAX_VALUE_BYTES = 1 << 30


class Reference(BaseModel, frozen=True):
    # Anyone who may send a payload can write a reference, so it has no room for a path or a URL.
    namespace_id: str = Field(pattern=r"^[0-9a-f-]{36}$")
    # Random, so that nobody can name a value without having read a run that names it.
    id: str = Field(pattern=r"^[0-9a-f]{32}$")
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int = Field(ge=0, le=MAX_VALUE_BYTES)

    @classmethod
    def of(cls, payloads: Payloads) -> Self:
        """Raises CodecError."""
        try:
            return cls.model_validate_json(payloads.payloads[0].data)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = ": ".join([*map(str, problem["loc"]), problem["msg"]])
            raise CodecError(f"A reference to a stored value is not valid: {reason:.200}.") from None

    def to_payloads(self) -> Payloads:
        payload = Payload(metadata={"encoding": REFERENCE}, data=self.model_dump_json().encode())
        payload.external_payloads.add(size_bytes=self.size)
        return Payloads(payloads=[payload])


def values_in(message: Message) -> Iterator[Payloads]:
    """Yields arguments and results, for the caller to change in place.

    Memos, headers, stream items and failures' details are left out, since lists and statuses must show them.
    """
    outermost_failure = None
    for part in parts_of(message):
        if outermost_failure is not None:
            if part is outermost_failure:
                outermost_failure = None
        elif isinstance(part, Failure):
            outermost_failure = part
        elif isinstance(part, Payloads):
            yield part


def references_in(message: Message) -> Iterator[Payloads]:
    return filter(is_reference, values_in(message))


def may_hold_references(message: Message) -> bool:
    """Searching the bytes is much faster than visiting the fields."""
    return REFERENCE in message.SerializeToString()


def ids_in(message: Message) -> set[str]:
    """The values that a message names. A reference that is not valid names none."""
    ids = set()
    if may_hold_references(message):
        for payloads in references_in(message):
            with contextlib.suppress(CodecError):
                ids.add(Reference.of(payloads).id)
    return ids
