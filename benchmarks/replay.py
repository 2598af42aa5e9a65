"""The processor time of a cold replay, at two lengths of history: `python -m benchmarks.replay`."""

import asyncio
import time

import perdure
from tests.support.histories import Recorder

step = perdure.activity_named("step", returns=int)


@perdure.workflow
async def in_sequence() -> None:
    while True:
        await step()


@perdure.workflow
async def fanning_out() -> None:
    while True:
        await asyncio.gather(*(step() for _ in range(500)))


def main() -> None:
    for workflow in (in_sequence, fanning_out):
        for length in (5_000, 50_000):
            with Recorder(workflow) as run:
                run.task()
                while len(run.history.events) < length:
                    run.complete(next(iter(run.activities)), 1).task()
            took = []
            for _ in range(5):
                began = time.process_time()
                perdure.check_replay(run.history, [workflow])
                took.append(time.process_time() - began)
            each = min(took) / len(run.history.events) * 1e6
            print(f"{workflow.name:12} {length:6} events {min(took) * 1e3:5.0f} ms {each:5.1f} µs an event")


if __name__ == "__main__":
    main()
