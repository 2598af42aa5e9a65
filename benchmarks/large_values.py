"""The memory that one large value takes through three steps and a replay: `python -m benchmarks.large_values`.

The client, the worker and the replay are processes of their own. Each reports how far its peak resident memory rose.
"""

import argparse
import asyncio
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from temporalio.api.history.v1 import History

import perdure
from perdure.encryption import EncryptionCodec
from perdure_server.serve import serve
from perdure_server.settings import Settings

QUEUE = "large-values"
STEPS = 3


@perdure.activity
async def rotate(document: bytes) -> bytes:
    """Every step gives a different value, so that none is stored only once."""
    return b"".join([memoryview(document)[1:], document[:1]])


@perdure.workflow
async def pipeline(document: bytes) -> bytes:
    for _ in range(STEPS):
        document = await rotate(document)
    return document


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def codec_of(options: argparse.Namespace) -> EncryptionCodec | None:
    return EncryptionCodec({"key": bytes(32)}) if options.encrypt else None


async def client(options: argparse.Namespace) -> None:
    async with await perdure.Client.connect(options.address, storage=options.storage, codec=codec_of(options)) as ours:
        document = os.urandom(options.size)
        result = await ours.execute(pipeline, document, id="pipeline", task_queue=QUEUE)
        assert len(result) == len(document) and result.startswith(memoryview(document)[STEPS:])


async def worker(options: argparse.Namespace) -> None:
    settings = {"cached_runs": 0 if options.replay_every_step else 10}
    async with (
        await perdure.Client.connect(options.address, storage=options.storage, codec=codec_of(options)) as ours,
        perdure.Worker(ours, task_queue=QUEUE, workflows=[pipeline], activities=[rotate], **settings),
    ):
        while not await ours.count("ExecutionStatus = 'Completed'"):
            await asyncio.sleep(0.1)


async def replay(options: argparse.Namespace) -> None:
    history = History.FromString(options.history)
    perdure.check_replay(history, [pipeline], storage=options.storage, codec=codec_of(options))


def measure(role, options: argparse.Namespace) -> str:
    before, began = peak_bytes(), time.process_time()
    asyncio.run(role(options))
    grown, took = peak_bytes() - before, time.process_time() - began
    return f"{role.__name__:6} {grown / 1e6:6.0f} MB, {grown / options.size:4.1f} copies, {took:5.1f} s of CPU"


async def main(options: argparse.Namespace) -> None:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:

        async def report(role) -> None:
            print(await asyncio.get_running_loop().run_in_executor(pool, measure, role, options))

        async with serve(Settings(listen="127.0.0.1:0")) as server:
            options.address = server.address
            await asyncio.gather(report(client), report(worker))
            options.history = (await perdure.Client(server.frontend).handle("pipeline").history()).SerializeToString()
        await report(replay)
    stored = sum(file.stat().st_size for file in Path(options.storage).glob("*/values/*/data"))
    print(f"The history has {len(options.history)} bytes, and the storage {stored / options.size:.0f} copies.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=200_000_000, help="In bytes.")
    parser.add_argument("--encrypt", action="store_true")
    parser.add_argument("--replay-every-step", action="store_true", help="The worker keeps no run in memory.")
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(parser.parse_args(namespace=argparse.Namespace(storage=directory))))
