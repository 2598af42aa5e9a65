"""Records histories with the Python that runs it: `python -m tests.unit.worker_runtime.record_histories`."""

import asyncio
import sys
from pathlib import Path

from google.protobuf.json_format import MessageToJson

from perdure.testing import Environment
from tests.support.programs import echo, every_feature, nudge, record

DIRECTORY = Path(__file__).parent / "histories" / f"3.{sys.version_info.minor}"


def save(name, history):
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    (DIRECTORY / f"{name}.json").write_text(MessageToJson(history, indent=None) + "\n")


async def on_the_engine():
    async with Environment() as env:
        env.client.connection.identity = "recorder"
        await env.serve(every_feature, echo)
        handle = await env.start(every_feature, True)
        await handle.update("echo", "b")
        for number in range(2):
            await handle.signal(nudge, number)
        await env.result(handle)
        return await env.client.handle(handle.id, run_id=handle.run_id).history()


if __name__ == "__main__":
    save("every-feature", asyncio.run(on_the_engine()))
    first = sys.version_info.minor * 1000
    histories = {seed: record(seed)[0] for seed in range(first, first + 100)}
    for seed in sorted(histories, key=lambda seed: len(histories[seed].events))[-4:]:
        save(f"program-{seed}", histories[seed])
