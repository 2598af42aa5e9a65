"""Real processes that are killed, cut off, blocked and stopped. The cases wait out a grace, so they run at once."""

import asyncio
import contextlib
from pathlib import Path

import perdure
from perdure_protocol.names import SESSION_GRACE_SECONDS
from tests.support.processes import Process, eventually, free_port
from tests.support.tools import PERDURE

WORKFLOWS = Path(__file__).with_name("liveness_workflows.py")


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
    def __init__(self, name, tmp_path, stack):
        self.name = name
        self.directory = tmp_path / name
        self.directory.mkdir()
        self._stack = stack
        self._processes = 0

    async def spawn(self, *arguments):
        self._processes += 1
        process = Process([*PERDURE, *arguments], self.directory / f"{self._processes}.log", ready="Serving")
        self._stack.push(process)
        return await asyncio.to_thread(process.start)

    def worker(self, address, *flags):
        return self.spawn("worker", WORKFLOWS, "--task-queue", self.name, "--address", address, *flags)

    async def begin(self, address, activity="on_a_thread"):
        client = await self._stack.enter_async_context(await perdure.Client.connect(address, timeout=60))
        handle = await client.start("run_activity", activity, self.directory, task_queue=self.name, task_timeout=60)
        await self.attempt(1)
        return handle

    def attempt(self, number):
        return eventually((self.directory / f"attempt-{number}").exists, what=f"attempt {number} of {self.name}")

    def finish(self):
        (self.directory / "finish").touch()


async def a_killed_workers_activity_runs_elsewhere(case, address):
    doomed = await case.worker(address)
    handle = await case.begin(address)
    doomed.kill()
    case.finish()
    await case.worker(address)
    assert await handle.result() == 2


async def a_worker_that_is_briefly_cut_off_keeps_its_activity(case, address):
    cable = Cable(address)
    await cable.plug_in()
    await case.worker(f"127.0.0.1:{cable.port}")
    handle = await case.begin(address)
    cable.unplug()
    await asyncio.sleep(1)
    await cable.plug_in()
    await asyncio.sleep(SESSION_GRACE_SECONDS + 2)
    case.finish()
    assert await handle.result() == 1
    cable.unplug()


async def a_blocked_interpreter_is_not_a_dead_worker(case, address):
    await case.worker(address)
    handle = await case.begin(address, "blocking_the_interpreter")
    await asyncio.sleep(1)
    case.finish()
    assert await handle.result() == 1


async def sigterm_lets_a_running_activity_finish(case, address):
    worker = await case.worker(address, "--grace", "120")
    handle = await case.begin(address)
    stopping = asyncio.create_task(asyncio.to_thread(worker.stop, 120))
    await eventually(lambda: "Stopping" in worker.output())
    case.finish()
    assert await stopping == 0
    await case.worker(address)
    assert await handle.result() == 1


async def sigterm_does_not_wait_for_a_thread_beyond_the_grace(case, address):
    worker = await case.worker(address, "--grace", "0.1")
    handle = await case.begin(address)
    assert await asyncio.to_thread(worker.stop, 120) == 0
    assert (await handle.describe()).activities[0].last_failure.type == "WorkerStopped"


async def a_worker_and_a_client_outlast_a_killed_server(case, _):
    address = f"127.0.0.1:{free_port()}"
    server = await case.spawn("server", "--listen", address, "--data-dir", case.directory / "data")
    await case.worker(address)
    handle = await case.begin(address)
    result = asyncio.create_task(handle.result())
    await asyncio.to_thread(server.restart)
    await asyncio.sleep(SESSION_GRACE_SECONDS + 2)
    case.finish()
    assert await result == 1


async def test_tasks_follow_their_workers_fate(server, tmp_path):
    cases = [
        a_killed_workers_activity_runs_elsewhere,
        a_worker_that_is_briefly_cut_off_keeps_its_activity,
        a_blocked_interpreter_is_not_a_dead_worker,
        sigterm_lets_a_running_activity_finish,
        sigterm_does_not_wait_for_a_thread_beyond_the_grace,
        a_worker_and_a_client_outlast_a_killed_server,
    ]
    async with contextlib.AsyncExitStack() as stack:
        runs = (case(Case(case.__name__, tmp_path, stack), server.address) for case in cases)
        outcomes = await asyncio.gather(*runs, return_exceptions=True)
        if failures := [outcome for outcome in outcomes if outcome]:
            raise ExceptionGroup("Some cases failed", failures)
