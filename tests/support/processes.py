"""Child processes for tests, and waiting on conditions."""

import asyncio
import inspect
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

_POLL_SECONDS = 0.02
# An etcd with a gigabyte of data can take over a minute.
_START_SECONDS = 200
# UDP sockets on the latest ports given out, so that no test process is given one whose server is not up just now.
_port_claims = deque()
_MAX_CLAIMS = 200


def free_port():
    """A port below the ephemeral range, so that no outgoing connection takes it while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _port_claims.append(claim)
            if len(_port_claims) > _MAX_CLAIMS:
                _port_claims.popleft().close()
            return port


def wait_until(condition, timeout=60, what=None, pause=_POLL_SECONDS):
    """Blocks until `condition()` is true, and returns its value."""
    ends = time.monotonic() + timeout
    while not (value := condition()):
        _check_time(ends, what or condition, value)
        time.sleep(pause)
    return value


async def eventually(condition, timeout=60, what=None):
    """Waits until `condition()`, plain or async, is true, and returns its value."""
    ends = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        _check_time(ends, what or condition, value)
        await asyncio.sleep(_POLL_SECONDS)


def _check_time(ends, what, value):
    if time.monotonic() > ends:
        raise AssertionError(f"Timed out waiting for {what}; the last value was {value!r}")


class Process:
    """A command whose output goes to a log. With `ready`, `start` waits for that text in the output."""

    def __init__(self, command, log, *, ready=None, env=None, cwd=None):
        self.command = [str(part) for part in command]
        self.log = Path(log)
        self._ready = ready
        self._env = {**os.environ, **(env or {})}
        self._cwd = cwd
        self._child = None
        self._log_start = 0

    def __enter__(self):
        return self.start()

    def __exit__(self, kind, error, traceback):
        self.kill()
        if error:
            print(f"--- {self.log} ---\n{self.output()[-4000:]}", file=sys.stderr)

    @property
    def pid(self):
        return self._child.pid

    @property
    def running(self):
        return self._child is not None and self._child.poll() is None

    def output(self):
        """What it has printed since it last started."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def start(self):
        assert not self.running, f"{self.command[0]} is already running"
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self._child = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._env, cwd=self._cwd
            )
        try:
            self.wait_for(self._is_ready, _START_SECONDS)
        except BaseException:
            self.kill()
            raise
        return self

    def wait_for(self, condition, timeout=60):
        """Blocks until the condition holds. Fails at once, with the log, if the process ends first."""

        def holds():
            running = self.running
            value = condition()
            assert value or running, f"{self.command} exited with {self._child.returncode}:\n{self.output()[-4000:]}"
            return value

        return wait_until(holds, timeout, what=f"{self.command[0]} (see {self.log})")

    def kill(self):
        """kill -9."""
        if self.running:
            self._child.kill()
            self._child.wait()

    def stop(self, timeout=30):
        """Asks it to stop, and returns its exit status."""
        try:
            self._child.terminate()
            self.thaw()
            return self.wait(timeout)
        finally:
            self.kill()

    def wait(self, timeout=60):
        return self._child.wait(timeout)

    def restart(self):
        """kill -9, then start."""
        self.kill()
        return self.start()

    def freeze(self):
        self._child.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._child.send_signal(signal.SIGCONT)

    def _is_ready(self):
        return self._ready is None or self._ready in self.output()
