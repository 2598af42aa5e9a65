"""Runs workflows without a pause until it is told to stop. It fails if one is lost, fails or has a wrong result."""

import asyncio
import itertools
import socket

from workflows import QUEUE, connect, until_exists


async def main():
    numbers, finished, name = itertools.count(), itertools.count(1), socket.gethostname()
    async with await connect() as client, asyncio.TaskGroup() as tasks:
        stop = tasks.create_task(until_exists(client, f"stop-{name}"))

        async def one_after_another():
            while not stop.done():
                number = next(numbers)
                assert (
                    await client.execute("times_eight", number, task_queue=QUEUE, id=f"{name}-{number}") == 8 * number
                )
                print(next(finished), flush=True)

        for _ in range(4):
            tasks.create_task(one_after_another())


asyncio.run(main())
