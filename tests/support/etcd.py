"""Real etcd servers on loopback."""

import contextlib
import http.client
import json
import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.processes import Process, free_port
from tests.support.tools import find_program

# etcd 3.4 will not start on Arm without this, and ignores it elsewhere.
ETCD_ENVIRONMENT = {"ETCD_UNSUPPORTED_ARCH": "arm64"}
_TLS_FILES = {"trusted-ca-file": "ca.crt", "cert-file": "tls.crt", "key-file": "tls.key"}


class Etcd(Process):
    """One member, with its data and log in `directory`. It keeps its data and its URL across restarts."""

    def __init__(self, directory, *flags, fsync=True, tls=None, peer_url=None, peers=None, host="127.0.0.1", prefix=()):
        """`tls` is a folder with the files of a TLS Secret, for the server and for its clients."""
        program = find_program("etcd")
        assert program, "etcd is not on PATH. `make tools` installs it; so does `apt install etcd-server`."
        self.port = free_port()
        self.host = host
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        self._tls = tls
        peer_url = peer_url or _free_url()
        peers = peers or [peer_url]
        command = [
            *prefix,
            program,
            f"--name=member{peers.index(peer_url)}",
            f"--data-dir={Path(directory) / 'etcd-data'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            "--initial-cluster=" + ",".join(f"member{index}={url}" for index, url in enumerate(peers)),
            # A lone member has no one to wait for before it elects itself.
            *(["--heartbeat-interval=20", "--election-timeout=200"] if len(peers) == 1 else []),
            *([] if fsync else ["--unsafe-no-fsync"]),
            *(["--client-cert-auth", *(f"--{flag}={tls / name}" for flag, name in _TLS_FILES.items())] if tls else []),
            *flags,
        ]
        super().__init__(command, Path(directory) / "etcd.log", env=ETCD_ENVIRONMENT)

    def is_leader(self):
        return self.metric("etcd_server_is_leader") == 1

    def metric(self, name):
        return float(re.search(rf"(?m)^{name} (.*)", self._request("GET", "/metrics"))[1])

    def compact(self, revision):
        reply = self._request("POST", "/v3/kv/compaction", json.dumps({"revision": revision, "physical": True}))
        assert "error" not in json.loads(reply), reply

    def _is_ready(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            return '"health":"true"' in self._request("GET", "/health")

    def _connect(self):
        if not self._tls:
            return http.client.HTTPConnection(self.host, self.port, timeout=10)
        context = ssl.create_default_context(cafile=self._tls / "ca.crt")
        context.load_cert_chain(self._tls / "tls.crt", self._tls / "tls.key")
        return http.client.HTTPSConnection(self.host, self.port, timeout=10, context=context)

    def _request(self, method, path, body=None):
        with contextlib.closing(self._connect()) as connection:
            connection.request(method, path, body)
            return connection.getresponse().read().decode()


@contextlib.contextmanager
def etcd_cluster(directory, size=3):
    """Yields the running members."""
    peers = [_free_url() for _ in range(size)]
    members = [Etcd(Path(directory) / f"member{index}", peer_url=url, peers=peers) for index, url in enumerate(peers)]
    try:
        # None is ready until most of them have started.
        with ThreadPoolExecutor(size) as pool:
            list(pool.map(Etcd.start, members))
        yield members
    finally:
        for member in members:
            member.kill()


def _free_url():
    return f"http://127.0.0.1:{free_port()}"
