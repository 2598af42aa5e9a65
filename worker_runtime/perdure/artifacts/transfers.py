"""Moves one artifact into or out of a pod's volume. A transfer is an entry of a step's inputs or outputs."""

import asyncio
import stat
import tempfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from perdure.artifacts import archives, references
from perdure.artifacts.references import KEPT_FOLDER, ArtifactError, Reference
from perdure.artifacts.volume import Parts, Volume, parts_of
from perdure_model.definition.containers.artifacts import BUCKET_SCHEMES, STORAGE_SCHEME
from perdure_protocol.object_store import ObjectStore

Transfer = dict[str, Any]


class _NotInBucket(ArtifactError):
    pass


def fetch(transfer: Transfer, volume: Volume, path: Parts, store: ObjectStore | None) -> None:
    if "from" in transfer:
        assert store
        _fetch_artifact(transfer, volume, path, store)
    elif "directory" in transfer:
        volume.make_directory(path)
    elif "bucket" in transfer:
        try:
            _fetch_from_bucket(transfer, volume, path, store)
        except _NotInBucket:
            if not transfer.get("optional"):
                raise
    else:
        # Its libraries are slow to import.
        from perdure.artifacts import web

        if "git" in transfer:
            volume.make_directory(path)
            revision, depth = transfer.get("revision", "HEAD"), transfer.get("depth")
            web.check_out(transfer["git"], revision, depth, volume, path, transfer.get("step", ""))
        else:
            _save(web.download(transfer["url"]), transfer, volume, path)


def keep(transfer: Transfer, volume: Volume, path: Parts, store: ObjectStore | None) -> dict[str, Any] | None:
    """Returns what later steps see of the artifact."""
    try:
        mode = volume.status(path).st_mode
    except FileNotFoundError:
        if transfer.get("optional"):
            return None
        raise ArtifactError("the container left nothing there") from None
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise ArtifactError("it is neither a file nor a directory, and a link is not followed")
    if "bucket" in transfer:
        return {"url": _copy_to_bucket(transfer["bucket"], volume, path, stat.S_ISDIR(mode), store)}
    assert store
    with references.upload(store, transfer["key"]) as upload:
        if stat.S_ISDIR(mode):
            archives.pack(volume, path, upload)
            return upload.reference("directory").to_manifest()
        _copy(volume, path, upload)
        return upload.reference("executable" if mode & stat.S_IXUSR else "file").to_manifest()


def _fetch_artifact(transfer: Transfer, volume: Volume, path: Parts, store: ObjectStore) -> None:
    reference = Reference.model_validate(transfer["from"])
    chunks, part = references.download(store, reference), parts_of(transfer.get("subPath", ""))
    if reference.type == "directory":
        archives.unpack_stream(chunks, volume, path, part)
    elif part:
        raise ArtifactError("it is a file, so it has no subPath")
    else:
        volume.write(path, chunks, reference.type == "executable" or transfer.get("executable", False))


def _fetch_from_bucket(transfer: Transfer, volume: Volume, path: Parts, store: ObjectStore | None) -> None:
    bucket, key = _open_bucket(transfer["bucket"], store)
    if not transfer["bucket"].endswith("/"):
        _save(_read(bucket, key), transfer, volume, path)
        return
    if transfer.get("sha256") or transfer.get("unpack"):
        raise ArtifactError("sha256 and unpack are for one object, not for a prefix")
    if not (sizes := asyncio.run(bucket.sizes(key))):
        raise _NotInBucket("the bucket has no object under that prefix")
    for name in sorted(sizes):
        if not (below := parts_of(name.removeprefix(key).lstrip("/"))):
            continue
        if not sizes[name] and _is_folder_marker(bucket, name):
            volume.make_directory(path + below)
        else:
            volume.write(path + below, bucket.read_blocking(name), transfer.get("executable", False))


def _is_folder_marker(bucket: ObjectStore, name: str) -> bool:
    """A marker's name ends with a slash. obstore's list drops that, so no object has the name that it gives."""
    try:
        list(bucket.read_blocking(name))
    except FileNotFoundError:
        return True
    return False


def _read(bucket: ObjectStore, key: str) -> Iterator[bytes]:
    try:
        yield from bucket.read_blocking(key)
    except FileNotFoundError:
        raise _NotInBucket(f"the bucket has no object {key}") from None


def _save(chunks: Iterator[bytes], transfer: Transfer, volume: Volume, path: Parts) -> None:
    chunks = references.checked(chunks, transfer.get("sha256"))
    if not transfer.get("unpack"):
        volume.write(path, chunks, transfer.get("executable", False))
        return
    # A zip archive's index is at its end, and nothing should be unpacked before the digest has been checked.
    with tempfile.TemporaryFile(dir=volume.root) as file:
        file.writelines(chunks)
        archives.unpack_file(file, volume, path)


def _copy_to_bucket(url: str, volume: Volume, path: Parts, is_directory: bool, store: ObjectStore | None) -> str:
    """Returns the URL that an input would take. A directory's files become objects under a prefix."""
    bucket, key = _open_bucket(url, store)
    if not is_directory:
        if url.endswith("/"):
            raise ArtifactError("it is a file, so the bucket's URL must name an object, with no final /")
        with references.upload(bucket, key) as upload:
            _copy(volume, path, upload)
        return url
    for file, status in volume.walk(path):
        if stat.S_ISREG(status.st_mode):
            with references.upload(bucket, "/".join([key, *file[len(path) :]]).lstrip("/")) as upload:
                _copy(volume, file, upload)
    return url.rstrip("/") + "/"


def _copy(volume: Volume, path: Parts, upload: references.Upload) -> None:
    with volume.open(path) as file:
        for chunk in archives.chunks_of(file):
            upload.write(chunk)


def _open_bucket(url: str, store: ObjectStore | None) -> tuple[ObjectStore, str]:
    if store and url.startswith(STORAGE_SCHEME):
        return store, "/".join([KEPT_FOLDER, *parts_of(url.removeprefix(STORAGE_SCHEME).lstrip("/"))])
    if not url.startswith(BUCKET_SCHEMES):
        raise ArtifactError(f"{url!r:.200} does not begin with {', '.join(BUCKET_SCHEMES)}")
    parts = urlsplit(url)
    root = f"{parts.scheme}://{parts.netloc}"
    return ObjectStore(root, "bucket"), "/".join(parts_of(url.removeprefix(root).lstrip("/")))
