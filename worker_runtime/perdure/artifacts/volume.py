"""Files beneath one directory, reached without ever following a symbolic link.

An archive, or an earlier step on a shared volume, may leave a link to anywhere. This program has the storage's
credentials, so it must neither read nor write through one. Each directory is opened relative to its parent's
descriptor, which also holds while another pod changes the volume.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from perdure.artifacts.references import ArtifactError

Parts = tuple[str, ...]

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def parts_of(name: str) -> Parts:
    """Splits a relative path. One that could lead outside is refused."""
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if name.startswith("/") or ".." in parts or "\0" in name:
        raise ArtifactError(f"the name {name!r:.200} leads outside its directory")
    return parts


class Volume:
    """What it creates is writable by all, since the step's container may run as any user."""

    def __init__(self, root: str) -> None:
        self.root = root

    def make_directory(self, path: Parts) -> None:
        with self._directory(path, create=True):
            pass

    def write(self, path: Parts, chunks: Iterable[bytes], executable: bool, mtime: float | None = None) -> None:
        """If the chunks end in an error, no file is left."""
        with self._vacated(path) as (parent, name):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(name, flags, 0o777 if executable else 0o666, dir_fd=parent), "wb") as file:
                try:
                    file.writelines(chunks)
                    file.flush()
                except BaseException:
                    os.unlink(name, dir_fd=parent)
                    raise
                if mtime is not None:
                    os.utime(file.fileno(), (mtime, mtime))

    def symlink(self, path: Parts, target: str) -> None:
        with self._vacated(path) as (parent, name):
            os.symlink(target, name, dir_fd=parent)

    def link(self, path: Parts, existing: Parts) -> None:
        with self._parent(existing) as (source, source_name), self._vacated(path) as (parent, name):
            os.link(source_name, name, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)

    def remove(self, path: Parts) -> None:
        with self._parent(path) as (parent, name):
            if stat.S_ISDIR(self.status(path).st_mode):
                shutil.rmtree(name, dir_fd=parent)
            else:
                os.unlink(name, dir_fd=parent)

    def status(self, path: Parts) -> os.stat_result:
        if not path:
            return os.stat(self.root)
        with self._parent(path) as (parent, name):
            return os.stat(name, dir_fd=parent, follow_symlinks=False)

    def read_link(self, path: Parts) -> str:
        with self._parent(path) as (parent, name):
            return os.readlink(name, dir_fd=parent)

    def open(self, path: Parts) -> BinaryIO:
        with self._parent(path) as (parent, name):
            # Without O_NONBLOCK, a pipe that has taken the file's place would block for ever.
            return open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb")

    def walk(self, path: Parts) -> Iterator[tuple[Parts, os.stat_result]]:
        """Everything beneath a directory, each directory before what it holds."""
        pending = [path]
        while pending:
            folder = pending.pop()
            with self._directory(folder) as descriptor:
                for name in sorted(os.listdir(descriptor)):
                    status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                    yield (*folder, name), status
                    if stat.S_ISDIR(status.st_mode):
                        pending.append((*folder, name))

    @contextlib.contextmanager
    def _vacated(self, path: Parts) -> Iterator[tuple[int, str]]:
        with self._parent(path, create=True) as (parent, name):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=parent)
            yield parent, name

    @contextlib.contextmanager
    def _parent(self, path: Parts, create: bool = False) -> Iterator[tuple[int, str]]:
        if not path:
            raise ArtifactError("it is a file, and that path is where a volume is mounted")
        with self._directory(path[:-1], create) as descriptor:
            yield descriptor, path[-1]

    @contextlib.contextmanager
    def _directory(self, path: Parts, create: bool = False) -> Iterator[int]:
        descriptor = os.open(self.root, _DIRECTORY)
        try:
            for name in path:
                if create:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, 0o777, dir_fd=descriptor)
                if not stat.S_ISDIR(os.stat(name, dir_fd=descriptor, follow_symlinks=False).st_mode):
                    raise ArtifactError(f"{name!r:.200} is not a directory, and a link to one is not followed")
                parent, descriptor = descriptor, os.open(name, _DIRECTORY, dir_fd=descriptor)
                os.close(parent)
            yield descriptor
        finally:
            os.close(descriptor)
