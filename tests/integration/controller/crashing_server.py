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
        self._crash_point = directory / "crash_point"
        command = [
            sys.executable,
            "-m",
            __name__,
            self._crash_point,
            "server",
            "--listen",
            self.address,
            "--etcd",
            etcd.url,
        ]
        super().__init__(command, directory / "server.log", ready="Serving on", cwd=REPOSITORY)

    def die_after(self, commits, kind, containing):
        """Counts the commits that have a write of this kind, to a key that contains this text."""
        draft = self._crash_point.with_suffix(".new")
        draft.write_text(json.dumps([commits, kind.__name__, containing]))
        draft.rename(self._crash_point)


def _serve(crash_point):
    commit = EtcdStore.commit

    async def commit_and_die(store, writes, guards=()):
        revision = await commit(store, writes, guards)
        if crash_point.exists():
            left, kind, containing = json.loads(crash_point.read_text())
            left -= any(type(write).__name__ == kind and containing.encode() in write.key for write in writes)
            crash_point.write_text(json.dumps([left, kind, containing]))
            if not left:
                crash_point.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return revision

    EtcdStore.commit = commit_and_die
    main()


if __name__ == "__main__":
    _serve(Path(sys.argv.pop(1)))
