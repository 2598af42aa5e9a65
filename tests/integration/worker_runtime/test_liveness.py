"""Real worker processes that are killed, cut off, blocked and stopped.

That a task outlasts the session's grace after a reconnection is tested in virtual time, in simulation/test_sessions.py.
"""

import asyncio
import contextlib
from pathlib import Path

import pytest

import perdure
from tests.support.processes import Process, eventually, free_port
from tests.support.tools import PERDURE

WORKFLOWS = Path(__file__).with_name("liveness_workflows.py")
QUEUE = "liveness"


class Cable:
    """A TCP proxy that can be unplugged."""

    def __init__(self, address):
        self.port = free_port()
        self._target = address.split(":")
        self._writers = []

    async def plug_in(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1", self.port)

    def unplug(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _join(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*self._target)
        self._writers += [writer, far_writer]
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()


class Case:
    """The processes of one test, and the directory through which it controls the activity."""

    def __init__(self, directory, stack):
        self.directory = directory
        self._stack = stack
        self._processes = 0

    async def spawn(self, *arguments):
        self._processes += 1
        process = Process([*PERDURE, *arguments], self.directory / f"{self._processes}.log", ready="Serving")
        self._stack.push(process)
        return await asyncio.to_thread(process.start)

    def worker(self, address, *flags):
        return self.spawn("worker", WORKFLOWS, "--task-queue", QUEUE, "--address", address, *flags)

    async def begin(self, address, activity="on_a_thread"):
        client = await self._stack.enter_async_context(await perdure.Client.connect(address, timeout=60))
        handle = await client.start("run_activity", activity, self.directory, task_queue=QUEUE, task_timeout=60)
        await self.attempt(1)
        return handle

    def attempt(self, number):
        return eventually((self.directory / f"attempt-{number}").exists, what=f"attempt {number}")

    def finish(self):
        (self.directory / "finish").touch()


@pytest.fixture
def case(tmp_path, stack):
    return Case(tmp_path, stack)


@pytest.fixture
def address(server):
    return server.address


async def test_a_killed_workers_activity_runs_elsewhere(address, case, monkeypatch):
    monkeypatch.setattr("perdure_controller.queues.sessions.SESSION_GRACE_SECONDS", 1)
    doomed = await case.worker(address)
    handle = await case.begin(address)
    doomed.kill()
    case.finish()
    await case.worker(address)
    assert await handle.result() == 2


async def test_a_worker_that_is_briefly_cut_off_keeps_its_activity(address, case):
    cable = Cable(address)
    await cable.plug_in()
    worker = await case.worker(f"127.0.0.1:{cable.port}")
    handle = await case.begin(address)
    cable.unplug()
    await eventually(lambda: "will keep trying" in worker.output(), what="the worker to notice")
    await cable.plug_in()
    case.finish()
    assert await handle.result() == 1
    cable.unplug()


async def test_a_blocked_interpreter_is_not_a_dead_worker(address, case):
    await case.worker(address)
    handle = await case.begin(address, "blocking_the_interpreter")
    assert await handle.result() == 1


async def test_sigterm_lets_a_running_activity_finish(address, case):
    worker = await case.worker(address, "--grace", "120")
    handle = await case.begin(address)
    stopping = asyncio.create_task(asyncio.to_thread(worker.stop, 120))
    await eventually(lambda: "Stopping" in worker.output())
    case.finish()
    assert await stopping == 0
    await case.worker(address)
    assert await handle.result() == 1


async def test_sigterm_does_not_wait_for_a_thread_beyond_the_grace(address, case):
    worker = await case.worker(address, "--grace", "0.1")
    handle = await case.begin(address)
    assert await asyncio.to_thread(worker.stop, 120) == 0
    assert (await handle.describe()).activities[0].last_failure.type == "WorkerStopped"


async def test_a_worker_and_a_client_outlast_a_killed_server(case):
    address = f"127.0.0.1:{free_port()}"
    server = await case.spawn("server", "--listen", address, "--data-dir", case.directory / "data")
    await case.worker(address)
    handle = await case.begin(address)
    result = asyncio.create_task(handle.result())
    await asyncio.to_thread(server.restart)
    case.finish()
    assert await result == 1
