"""Network namespaces on one bridge, which is itself in a namespace with no way out."""

import os
import subprocess
import sys

from tests.support.processes import Process

_INSIDE = "PERDURE_FAULTS_ISOLATED"
_SUBNET = "10.88.0"
_NOBODY = "02:00:00:00:00:01"

# When the first process inside ends, so do all the others.
UNSHARE = [
    "unshare",
    *(["--map-root-user"] if os.geteuid() else []),
    *("--net", "--mount", "--pid", "--mount-proc", "--kill-child"),
]


def isolate_this_command():
    """Runs the command again in new namespaces, and returns only there."""
    if _INSIDE not in os.environ:
        os.execvpe(UNSHARE[0], [*UNSHARE, *sys.orig_argv], {**os.environ, _INSIDE: "1"})
    assert os.getpid() == 1, "This would change the machine's own network."
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "switch", "up", "type", "bridge")
    run("ip", "address", "add", f"{_SUBNET}.254/24", "dev", "switch")


def run(*command):
    subprocess.run([str(part) for part in command], check=True)


class Node(Process):
    """A namespace with one address. A command that begins with `prefix` runs in it."""

    def __init__(self, directory, number):
        super().__init__(
            ["unshare", "--net", "sh", "-c", "echo ready; exec sleep infinity"], directory / "nodes.log", ready="ready"
        )
        self.host = f"{_SUBNET}.{number}"
        self._port = f"port{number}"

    def start(self):
        super().start()
        self.prefix = ("nsenter", f"--net=/proc/{self.pid}/ns/net")
        run("ip", "link", "add", self._port, "type", "veth", "peer", "name", "eth0", "netns", self.pid)
        run("ip", "link", "set", self._port, "master", "switch", "up")
        self._ip("address", "add", f"{self.host}/24", "dev", "eth0")
        self._ip("link", "set", "eth0", "up")
        self._ip("link", "set", "lo", "up")
        return self

    def cut_from(self, other):
        """Silently drops this node's packets to the other."""
        self._ip("neighbour", "replace", other.host, "lladdr", _NOBODY, "dev", "eth0", "nud", "permanent")

    def heal(self):
        self._ip("neighbour", "flush", "dev", "eth0", "nud", "permanent")

    def _ip(self, *words):
        run(*self.prefix, "ip", *words)
