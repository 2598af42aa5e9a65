"""Packs a directory as a tar stream, and unpacks tar and zip archives, with memory that does not grow with them."""

import io
import os
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from perdure.artifacts.references import ArtifactError, Upload
from perdure.artifacts.volume import Parts, Volume, parts_of

CHUNK_BYTES = 1 << 20

# How a zip archive begins, with entries and without. A tar archive begins with a file's name, such as PKG-INFO.
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_MAX_LINK_BYTES = 4096

# The stubs of tarfile do not know its `members` and `copybufsize`, nor that a stream needs only `write`.
_open_tar: Any = tarfile.open


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def pack(volume: Volume, directory: Parts, destination: Upload) -> None:
    """Sockets, pipes and devices are left out."""
    with _open_tar(fileobj=destination, mode="w|", bufsize=CHUNK_BYTES, copybufsize=CHUNK_BYTES) as archive:
        for path, status in volume.walk(directory):
            member = tarfile.TarInfo("/".join(path[len(directory) :]))
            member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
            if stat.S_ISREG(status.st_mode):
                member.size = status.st_size
                with volume.open(path) as file:
                    archive.addfile(member, file)
            elif stat.S_ISDIR(status.st_mode):
                member.type = tarfile.DIRTYPE
                archive.addfile(member)
            elif stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, volume.read_link(path)
                archive.addfile(member)
            archive.members.clear()


def unpack_stream(chunks: Iterator[bytes], volume: Volume, destination: Parts, part: Parts = ()) -> None:
    """Unpacks an uncompressed tar stream, or only the file or directory `part` of it."""
    with _open_tar(fileobj=_ChunkReader(chunks), mode="r|", bufsize=1 << 16) as archive:
        found = _unpack_tar(archive, volume, destination, part)
    # The digest is checked at the very end, after the archive's padding.
    for _ in chunks:
        pass
    if part and not found:
        raise ArtifactError(f"it has no {'/'.join(part)}")


def unpack_file(file: IO[bytes], volume: Volume, destination: Parts) -> None:
    """Unpacks a zip archive, or a tar archive with any usual compression."""
    file.seek(0)
    is_zip = file.read(4) in _ZIP_SIGNATURES
    file.seek(0)
    if not is_zip:
        with _open_tar(fileobj=file) as tar:
            _unpack_tar(tar, volume, destination, ())
        return
    volume.make_directory(destination)
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            path = destination + parts_of(member.filename)
            if member.is_dir():
                volume.make_directory(path)
                continue
            if path == destination:
                raise ArtifactError("it has a file with no name")
            with archive.open(member) as content:
                if stat.S_ISLNK(mode := member.external_attr >> 16):
                    volume.symlink(path, os.fsdecode(content.read(_MAX_LINK_BYTES)))
                else:
                    volume.write(path, chunks_of(content), _is_executable(mode))


def _unpack_tar(archive: Any, volume: Volume, destination: Parts, part: Parts) -> bool:
    """Returns whether it unpacked anything."""
    found = False
    if not part:
        volume.make_directory(destination)
    while member := archive.next():
        archive.members.clear()
        name = parts_of(member.name)
        if name[: len(part)] != part:
            continue
        found, path = True, destination + name[len(part) :]
        if member.isdir():
            volume.make_directory(path)
        elif member.isreg():
            volume.write(path, chunks_of(archive.extractfile(member)), _is_executable(member.mode), member.mtime)
        elif path == destination:
            raise ArtifactError(f"{member.name!r:.200} is neither a file nor a directory")
        elif member.issym():
            volume.symlink(path, member.linkname)
        elif member.islnk():
            volume.link(path, destination + parts_of(member.linkname))
        else:
            raise ArtifactError(f"{member.name!r:.200} is a device or a pipe")
    return found


def _is_executable(mode: int) -> bool:
    return bool(mode & stat.S_IXUSR)


class _ChunkReader:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._current = io.BytesIO()

    def read(self, size: int) -> bytes:
        if data := self._current.read(size):
            return data
        self._current = io.BytesIO(next(self._chunks, b""))
        return self._current.read(size)
