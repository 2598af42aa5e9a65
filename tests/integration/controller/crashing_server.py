"""A `perdure server` that sends itself SIGKILL just after a write that the test has chosen."""

import json
import os
import signal
import sys
from pathlib import Path

from perdure_cli.main import main
from perdure_cluster.store.etcd import EtcdStore
from tests.support.processes import Process, free_port
from tests.support.tools import REPOSITORY


class CrashingServer(Process):
    def __init__(self, directory, etcd):
        self.address = f"127.0.0.1:{free_port()}"
        self._fuse = directory / "fuse"
        command = [sys.executable, "-m", __name__, self._fuse, "server", "--listen", self.address, "--etcd", etcd.url]
        super().__init__(command, directory / "server.log", ready="Serving on", cwd=REPOSITORY)

    def die_after(self, commits, kind, containing):
        """Counts the commits that have a write of this kind, to a key that contains this text."""
        lit = self._fuse.with_suffix(".new")
        lit.write_text(json.dumps([commits, kind.__name__, containing]))
        lit.rename(self._fuse)


def _serve(fuse):
    commit = EtcdStore.commit

    async def commit_and_die(store, writes, guards=()):
        revision = await commit(store, writes, guards)
        if fuse.exists():
            left, kind, containing = json.loads(fuse.read_text())
            left -= any(type(write).__name__ == kind and containing.encode() in write.key for write in writes)
            fuse.write_text(json.dumps([left, kind, containing]))
            if not left:
                fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return revision

    EtcdStore.commit = commit_and_die
    main()


if __name__ == "__main__":
    _serve(Path(sys.argv.pop(1)))
