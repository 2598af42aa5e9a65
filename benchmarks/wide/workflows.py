"""A workflow for each feature, on Perdure's runtime. Each returns how many items it dealt with."""

import asyncio

import perdure

MIB = 1 << 20

item = perdure.Signal[int]("item")
count = perdure.Query[[], int]("count")
add = perdure.Update[[int], int]("add")


@perdure.activity
async def echo(value: int) -> int:
    return value


@perdure.activity
async def echo_bytes(value: bytes) -> bytes:
    return value


@perdure.workflow
async def inbox(size: int) -> int:
    held: list[int] = []
    count.handler(lambda: len(held))

    @add.handler
    def hold(value: int) -> int:
        held.append(value)
        return len(held)

    for _ in range(size):
        hold(await item.receive())
    return size


@perdure.workflow
async def timers(size: int) -> int:
    return len(await asyncio.gather(*(asyncio.sleep(0.001 + number / 1e6) for number in range(size))))


@perdure.workflow
async def leaf(value: int) -> int:
    return value


@perdure.workflow
async def children(size: int) -> int:
    return sum(await asyncio.gather(*(leaf(1) for _ in range(size))))


@perdure.workflow
async def fan_out(size: int) -> int:
    return sum(await asyncio.gather(*(echo(1) for _ in range(size))))


@perdure.workflow
async def payloads(size: int) -> int:
    return sum([len(await echo_bytes(bytes(MIB))) for _ in range(size)]) // MIB


@perdure.workflow
async def steps(size: int) -> int:
    return sum([await echo(1) for _ in range(size)])
