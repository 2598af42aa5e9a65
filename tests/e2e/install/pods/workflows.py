"""What the workers of the installation tests run."""

import asyncio
import contextlib
import os
import socket

import perdure

QUEUE = "default"


async def connect():
    return await perdure.Client.connect(
        os.environ["PERDURE_ADDRESS"], os.environ["PERDURE_NAMESPACE"], timeout=300, patience=300
    )


async def until_exists(client, workflow_id):
    """How a test tells a pod to go on: it starts a workflow with that id."""
    while True:
        with contextlib.suppress(perdure.NotFound):
            return await client.handle(workflow_id).describe()
        await asyncio.sleep(0.5)


@perdure.activity
async def double(number: int) -> int:
    return 2 * number


@perdure.workflow
async def times_eight(number: int, pause: float = 0.2) -> int:
    number = await double(await double(number))
    await asyncio.sleep(pause)
    return await double(number)


@perdure.activity(timeout=1800)
async def hold(name: str) -> list:
    print(f"Holding {name}.", flush=True)
    async with await connect() as client:
        await until_exists(client, f"release-{name}")
    return [socket.gethostname(), perdure.activity_info().attempt]


@perdure.workflow
async def held(name: str) -> list:
    return await hold(name)
