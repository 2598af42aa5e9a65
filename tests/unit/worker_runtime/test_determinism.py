import asyncio
import gc
import logging
import os
import random
import secrets
import socket
import subprocess
import sys
import textwrap
import threading
import time
import uuid
from datetime import UTC, date, datetime
from pathlib import Path

import pytest

import perdure
from tests.support.histories import START_TIME, Recorder


def evaluated(function, run_id="run-1"):
    @perdure.workflow
    async def evaluate():
        return function()

    with Recorder(evaluate, run_id=run_id) as run:
        run.task()
        return run.result


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.time(),
        lambda: time.time_ns() / 1e9,
        lambda: time.mktime(time.localtime()),
        lambda: int(time.strftime("%s")),
        lambda: datetime.now().timestamp(),
        lambda: datetime.now(UTC).timestamp(),
        lambda: datetime.utcnow().replace(tzinfo=UTC).timestamp(),
        lambda: datetime.today().timestamp(),
        lambda: perdure.now().timestamp(),
        lambda: START_TIME + time.monotonic() + time.perf_counter(),
        lambda: START_TIME + (date.today() - date.fromtimestamp(START_TIME)).days,
    ],
)
def test_every_clock_shows_the_time_of_the_task(read):
    assert int(evaluated(read)) == START_TIME


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: random.sample(range(10**9), 3),
        lambda: random.gauss(),
        lambda: random.randbytes(8).hex(),
        lambda: random.Random().random(),
        lambda: str(uuid.uuid4()),
    ],
)
def test_chance_is_the_same_for_one_run_and_differs_between_runs(draw):
    first = evaluated(draw)
    draw()
    assert evaluated(draw) == first != evaluated(draw, "run-2")
    assert draw() != draw()


def test_names_that_were_imported_before_perdure_replay_too():
    script = """
        from dataclasses import dataclass, field
        from datetime import datetime
        from random import choice, random
        from time import time
        from uuid import uuid4
        from pydantic import BaseModel, Field

        class Model(BaseModel):
            at: datetime = Field(default_factory=datetime.now)

        class Outer(BaseModel):
            inner: Model

        @dataclass
        class Record:
            at: float = field(default_factory=time)
            clock = time

        def stamp(clock=time):
            return clock()

        import perdure
        from tests.support.histories import Recorder

        @perdure.workflow
        async def read():
            nested = Outer.model_validate({"inner": {}}).inner
            times = [time(), stamp(), Record().at, Record().clock(), Model().at.timestamp(), nested.at.timestamp()]
            return [[int(each) for each in times], random(), choice(range(10**9)), str(uuid4())]

        with Recorder(read) as run:
            run.task()
            print(run.result)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    first, second = (subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True) for _ in range(2))
    assert first == second
    assert first.startswith(f"[{[START_TIME] * 6}")


@pytest.mark.parametrize(
    ("act", "refusal"),
    [
        (lambda path: path.write_text("a"), "use files"),
        (lambda path: os.listdir(path.parent), "use files"),
        (lambda path: path.exists(), "use files"),
        (lambda path: os.path.getsize(path.parent), "use files"),
        (lambda path: socket.socket(), "use the network"),
        (lambda path: socket.getaddrinfo("127.0.0.1", 1), "use the network"),
        (lambda path: asyncio.get_running_loop().create_connection(None, "127.0.0.1", 1), "use the network"),
        (lambda path: subprocess.run(["touch", path]), "start or signal a process"),
        (lambda path: threading.Thread(target=path.touch).start(), "start a thread"),
        (lambda path: asyncio.get_running_loop().run_in_executor(None, path.touch), "use a thread"),
        (lambda path: threading.Event().wait(), "wait for a thread"),
        (lambda path: time.sleep(1), "call time.sleep.*await asyncio.sleep"),
        (lambda path: secrets.token_hex(), "ask for secure random bytes"),
        (lambda path: uuid.uuid1(), "call uuid1"),
    ],
)
def test_io_is_refused_with_its_line_even_if_the_code_catches_the_error(act, refusal, tmp_path):
    def swallows_the_error():
        try:
            act(tmp_path / "file")
        except Exception:
            return "went on"

    with pytest.raises(perdure.ForbiddenInWorkflow, match=f"^Workflow code may not {refusal}") as raised:
        evaluated(swallows_the_error)
    assert f"test_determinism.py:{act.__code__.co_firstlineno} (`(lambda path" in str(raised.value)
    assert not (tmp_path / "file").exists()


def test_imports_and_log_handlers_may_use_files_and_do_not_disturb_the_runs_chance(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text(
        "import random, uuid\nrandom.random(), uuid.uuid4(), open(__file__).close()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    log = logging.Logger("own")
    log.addHandler(logging.FileHandler(tmp_path / "log", delay=True))

    def work():
        import imported_late  # noqa: F401

        log.error("Written")
        return random.random()

    assert evaluated(work) == evaluated(lambda: random.random())
    log.handlers[0].close()
    assert (tmp_path / "log").read_text() == "Written\n"


def test_a_finalizer_that_interrupts_a_workflow_may_use_files(tmp_path):
    class Scratch:
        def __del__(self):
            (tmp_path / "cleaned").touch()

    held = [Scratch()]
    held[0].cycle = held[0]
    evaluated(lambda: held.clear() or gc.collect())
    assert (tmp_path / "cleaned").exists()


def test_the_logger_is_quiet_on_replay(caplog):
    @perdure.workflow
    async def chatty():
        perdure.logger.warning("Once")
        await asyncio.sleep(1)

    with Recorder(chatty) as run:
        run.task()
    perdure.check_replay(run.history, [chatty])
    assert [(record.message, record.workflow_id) for record in caplog.records] == [("Once", "recorded")]


async def spin():
    while True:
        try:
            sum(range(10))
        except Exception:
            continue


async def spin_politely():
    while True:
        await asyncio.sleep(0)


@pytest.mark.parametrize("body", [spin, spin_politely])
def test_a_workflow_that_never_waits_is_stopped(body):
    with Recorder(perdure.workflow(body)) as run:
        run.catalog.deadlock_detector.start(0.2)
        with pytest.raises(perdure.WorkflowStuck, match=r"ran for 0.2 s without waiting.*test_determinism.py"):
            run.task()
        run.catalog.deadlock_detector.stop()
