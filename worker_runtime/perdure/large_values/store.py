"""Writes values to a namespace's folder in object storage, and reads them back."""

import asyncio
import contextlib
import copy
import hashlib
import secrets
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from google.protobuf.message import DecodeError, Message
from temporalio.api.common.v1 import Payloads

from perdure.codecs.codec import CodecError, PayloadCodec
from perdure.codecs.transcoding import decoded, encoded
from perdure.large_values.holds import HOLDS, VALUES, Holder
from perdure.large_values.references import MAX_VALUE_BYTES, Reference, ids_in, may_hold_references, references_in
from perdure.storage import Storage, find_namespace_id, open_folder
from perdure_protocol.digests import DigestWriter, WrongDigest, checked
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.errors import CallError, InvalidArgument
from perdure_protocol.large_values import is_reference
from perdure_protocol.limits import MIB
from perdure_protocol.proto.roles_pb2 import TaskToken

if TYPE_CHECKING:
    from perdure_protocol.object_store import ObjectStore

Loaded = TypeVar("Loaded", bound=Message)

_CHUNK_BYTES = 8 * MIB
_MAX_REMEMBERED = 10_000


class ValueStore:
    """Raises CodecError if the storage or the codec fails.

    With no `engine`, as for an exported history, it only reads, and from the folder that each reference names.
    """

    def __init__(
        self, storage: Storage, codec: PayloadCodec | None, engine: Endpoint | None = None, namespace: str = ""
    ) -> None:
        self.storage = storage
        self.namespace = namespace
        self._codec = codec
        self._engine = engine
        self._namespace_id = ""
        self._folders: dict[str, ObjectStore] = {}
        # What runs have stored, by the digest before encoding. A retried task or a fan-out stores a value only once.
        self._stored: OrderedDict[tuple[Holder, bytes], Reference] = OrderedDict()
        self._held: OrderedDict[tuple[Holder, str], None] = OrderedDict()

    async def store(self, payloads: Payloads, holder: Holder | None, threshold: int) -> bool:
        """Puts a reference in their place, and returns True, if they pass the threshold once they are encoded."""
        data = payloads.SerializeToString()
        # A codec may add to them, as encryption and base64 do.
        if len(data) <= (threshold if self._codec is None else threshold // 2):
            return False
        # Only a run's hold is sure to have kept what was stored earlier.
        known_as = (holder, await asyncio.to_thread(_digest, data)) if holder and holder.kind == "run" else None
        reference = self._stored.get(known_as) if known_as else None
        if reference is None:
            if self._codec is not None:
                del data
                data = (await encoded(self._codec, payloads)).SerializeToString()
                if len(data) <= threshold:
                    return False
            reference = await self._write(data, holder)
        if known_as:
            _remember(self._stored, known_as, reference)
        payloads.CopyFrom(reference.to_payloads())
        return True

    async def load(self, payloads: Payloads) -> Payloads:
        """What a reference stands for. Other payloads are returned as they are."""
        if not is_reference(payloads):
            return payloads
        reference = Reference.of(payloads)
        with _as_codec_error(f"Cannot read the stored value {reference.id}"):
            if not await self._may_read(reference):
                raise CodecError(f"it does not belong to the namespace {self.namespace}.")
            stored = await asyncio.to_thread(_download, await self._folder(reference.namespace_id), reference)
            return stored if self._codec is None else await decoded(self._codec, stored)

    async def load_arguments(self, payloads: Payloads, task_token: bytes) -> Payloads:
        """For an attempt of an activity. A standalone activity has no workflow task to put its hold on them."""
        if is_reference(payloads):
            await self.hold(ids_in(payloads), Holder.of_task(TaskToken.FromString(task_token)))
        return await self.load(payloads)

    async def loaded(self, message: Loaded) -> Loaded:
        """The message, or a copy with values in place of its references."""
        if not may_hold_references(message):
            return message
        message = copy.deepcopy(message)
        await self.load_in_place(references_in(message))
        return message

    async def load_in_place(self, references: Iterable[Payloads]) -> None:
        for payloads in references:
            payloads.CopyFrom(await self.load(payloads))
            # The iterator may run workflow code, which is then done with this value.
            del payloads

    async def hold(self, ids: Iterable[str], holder: Holder) -> None:
        with _as_codec_error("Cannot put a hold on a stored value"):
            for id in ids:
                if (holder, id) not in self._held:
                    await (await self.folder()).put(f"{HOLDS}/{id}/{holder.name}", holder.to_bytes())
                _remember(self._held, (holder, id), None)

    async def folder(self) -> "ObjectStore":
        """The namespace's own. Raises CallError."""
        return await self._folder(await self._own_id())

    async def _write(self, data: bytes, holder: Holder | None) -> Reference:
        if len(data) > MAX_VALUE_BYTES:
            raise InvalidArgument(f"A value is {len(data)} bytes, and a stored value may have {MAX_VALUE_BYTES}.")
        id, failed = secrets.token_hex(16), f"Cannot store a value of {len(data)} bytes"
        with _as_codec_error(failed):
            # A client may outlive its namespace, whose name another then takes.
            namespace_id = await self._own_id(refresh=holder is None or holder.kind != "run")
            folder = await self._folder(namespace_id)
        if holder:
            # First, so that a sweep also finds what an interrupted upload has left.
            await self.hold([id], holder)
        with _as_codec_error(failed):
            sha256 = await asyncio.to_thread(_upload, folder, id, data)
        return Reference(namespace_id=namespace_id, id=id, sha256=sha256, size=len(data))

    async def _may_read(self, reference: Reference) -> bool:
        if self._engine is None or reference.namespace_id == self._namespace_id:
            return True
        return reference.namespace_id == await self._own_id(refresh=True)

    async def _own_id(self, *, refresh: bool = False) -> str:
        if refresh or not self._namespace_id:
            assert self._engine
            self._namespace_id = await find_namespace_id(self._engine, self.namespace)
        return self._namespace_id

    async def _folder(self, namespace_id: str) -> "ObjectStore":
        if namespace_id not in self._folders:
            self._folders[namespace_id] = await open_folder(self.storage.location, namespace_id)
        return self._folders[namespace_id]


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _upload(folder: "ObjectStore", id: str, data: bytes) -> str:
    with folder.write_blocking(f"{VALUES}/{id}/data") as write:
        writer = DigestWriter(write)
        for start in range(0, len(data), _CHUNK_BYTES):
            writer.write(data[start : start + _CHUNK_BYTES])
    return writer.sha256


def _download(folder: "ObjectStore", reference: Reference) -> Payloads:
    data = bytearray()
    try:
        for chunk in checked(folder.read_blocking(f"{VALUES}/{reference.id}/data"), reference.sha256):
            data += chunk
            if len(data) > reference.size:
                raise CodecError(f"it is corrupt: it has more than the {reference.size} bytes that were written.")
        return Payloads.FromString(data)  # type: ignore[arg-type]
    except FileNotFoundError:
        raise CodecError("it is missing. It was deleted, or was written with another PERDURE_STORAGE.") from None
    except (WrongDigest, DecodeError) as error:
        raise CodecError(f"it is corrupt: {error}.") from None


@contextlib.contextmanager
def _as_codec_error(what: str) -> Iterator[None]:
    """A failure of the storage must not look like one of the server, which callers retry or pass over in silence."""
    try:
        yield
    except CallError as error:
        raise CodecError(f"{what}: {error.message}") from None


def _remember(recent: OrderedDict[Any, Any], key: object, value: object) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _MAX_REMEMBERED:
        recent.popitem(last=False)
