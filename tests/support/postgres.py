"""A real PostgreSQL server on loopback."""

import contextlib
import itertools
import os
import signal
import subprocess
from pathlib import Path

import asyncpg

from tests.support.processes import Process, free_port
from tests.support.tools import find_program

# PostgreSQL refuses to run as root. As another user it still has to reach root's folders: the checkout and pytest's.
_NOT_AS_ROOT = [
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--securebits=+no_setuid_fixup"),
    *("--inh-caps=-all,+dac_override", "--ambient-caps=+dac_override"),
]


def postgres_command(name):
    """The command for one of PostgreSQL's programs, all from one installation."""
    server = find_program("postgres")
    assert server, "postgres is not on PATH. `make tools` installs it."
    return [*(_NOT_AS_ROOT if os.geteuid() == 0 else []), str(Path(server).resolve().with_name(name))]


class Postgres(Process):
    """One server, with its data and log in `directory`. It keeps its data and its port across restarts."""

    def __init__(self, directory, *settings, fsync=True, host="127.0.0.1", prefix=(), user="perdure"):
        self.host = host
        self._user = user
        self.port = free_port()
        self._data = Path(directory) / "postgres-data"
        self._numbers = itertools.count()
        settings = [f"port={self.port}", f"listen_addresses={host}", "unix_socket_directories=", *settings]
        settings += [] if fsync else ["fsync=off"]
        command = [*prefix, *postgres_command("postgres"), "-D", self._data, *(f"--{each}" for each in settings)]
        super().__init__(command, Path(directory) / "postgres.log", ready="ready to accept connections")

    def start(self):
        if not self._data.exists():
            options = [f"--username={self._user}", "--auth=trust", "--no-sync", "--no-locale", "--encoding=UTF8"]
            subprocess.run([*postgres_command("initdb"), *options, self._data], check=True, stdout=subprocess.DEVNULL)
            with (self._data / "pg_hba.conf").open("a") as access:
                access.write("host all all samenet trust\n")
        return super().start()

    def kill(self):
        """An immediate shutdown, which writes nothing. Unlike kill -9 it ends the server's other processes too."""
        if self.running:
            self.thaw()
            self._child.send_signal(signal.SIGQUIT)
            self._child.wait()

    def freeze(self):
        """Each connection has a process of its own."""
        super().freeze()
        self._signal_children(signal.SIGSTOP)

    def thaw(self):
        self._signal_children(signal.SIGCONT)
        super().thaw()

    def _signal_children(self, number):
        children = subprocess.run(["pgrep", "-P", str(self.pid)], capture_output=True, text=True).stdout
        for pid in children.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), number)

    def url(self, name="postgres"):
        return f"postgresql://{self._user}@{self.host}:{self.port}/{name}"

    async def new_database(self):
        """Returns the URL of an empty database."""
        name = f"test_{next(self._numbers)}"
        await execute(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)


async def execute(url, sql):
    async with contextlib.AsyncExitStack() as stack:
        connection = await asyncpg.connect(url)
        stack.push_async_callback(connection.close)
        return await connection.fetch(sql)
