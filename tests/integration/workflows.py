"""What these tests run. The histories in tests/fixtures replay some of them, so add to it, and change none."""

import asyncio
from typing import Any

import perdure

QUEUE = "operations"

message = perdure.Signal[Any]("message")

# The input of each activity that ran in this process.
performed = []


@perdure.activity
async def note(value: Any) -> Any:
    performed.append(value)
    return value


@perdure.activity(retry=perdure.RetryPolicy(max_attempts=1))
async def charge(card: str) -> str:
    performed.append(card)
    if card == "expired":
        raise ValueError("The card has expired")
    return f"charged {card}"


@perdure.activity
async def reverse(data: bytes) -> bytes:
    return data[::-1]


@perdure.workflow
async def steps(count: int) -> list[int]:
    return [await note(number) for number in range(count)]


@perdure.workflow
async def order(card: str) -> list[str]:
    reserved = await note("reserve")
    await asyncio.sleep(0.01)
    charged = await charge.options(summary="pay")(card)
    return [reserved, charged, await shipping("post")]


@perdure.workflow
async def shipping(carrier: str) -> str:
    return await note(carrier)


@perdure.workflow
async def side_by_side(*cards: str) -> list[str]:
    outcomes = await asyncio.gather(*map(charge, cards), return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


@perdure.workflow
async def collect(count: int) -> list[Any]:
    return [await note(await message.receive()) for _ in range(count)]


@perdure.workflow
async def turn(name: str, legs: int = 1) -> None:
    """Notes that it has begun, and waits for a signal."""
    await note(name)
    await message.receive()
    if legs > 1:
        perdure.continue_as_new(name, legs - 1)


@perdure.workflow
async def chain(length: int) -> None:
    if length > 1:
        perdure.continue_as_new(length - 1)


@perdure.workflow
async def fail() -> None:
    raise perdure.ApplicationError("As asked")


@perdure.workflow
async def sleeper(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "awake"


@perdure.workflow
async def tree(depth: int, width: int, namespace: str | None = None) -> int:
    """Counts its descendants and itself. With `namespace`, its children run there."""
    id, where = perdure.info().workflow_id, {"namespace": namespace} if namespace else {}
    children = [tree.options(id=f"{id}.{number}", **where)(depth - 1, width) for number in range(width if depth else 0)]
    return 1 + sum(await asyncio.gather(*children))


@perdure.workflow
async def abandon() -> None:
    id = f"{perdure.info().workflow_id}.child"
    await collect.options(id=id, on_parent_close="abandon").start(1)


@perdure.workflow
async def supervise() -> str:
    """Says what kind of failure ended its child."""
    try:
        await collect.options(id=f"{perdure.info().workflow_id}.child")(1)
    except perdure.ChildError as error:
        return type(error.__cause__).__name__
    return "none"


@perdure.workflow
async def fan_out(data: bytes, times: int) -> bytes:
    return b"".join(await asyncio.gather(*(reverse(data) for _ in range(times))))


WORKFLOWS = [each for each in list(globals().values()) if isinstance(each, perdure.Workflow)]
ACTIVITIES = [note, charge, reverse]
