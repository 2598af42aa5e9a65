"""What the e2e tests run."""

import asyncio
from pathlib import Path
from typing import Any

import perdure

message = perdure.Signal[Any]("message")


@perdure.activity
async def echo(value: Any) -> Any:
    return value


@perdure.activity
async def note(path: str, line: str) -> None:
    with Path(path).open("a") as ledger:
        print(line, file=ledger)


@perdure.activity(retry=perdure.RetryPolicy(max_attempts=1))
async def charge(amount: int) -> None:
    raise ValueError(f"The card was declined for {amount}")


@perdure.activity(retry=perdure.RetryPolicy(max_attempts=0, initial_interval=60))
async def call_supplier() -> None:
    raise ConnectionError("The supplier is down")


@perdure.workflow
async def mirror(*values: Any) -> Any:
    return await echo(list(values))


@perdure.workflow
async def run_id() -> str:
    return await echo(perdure.info().run_id)


@perdure.workflow
async def declined() -> None:
    await charge(12)


@perdure.workflow
async def retrying() -> None:
    await call_supplier()


@perdure.workflow
async def third_time_lucky() -> int:
    if perdure.info().attempt < 3:
        raise perdure.ApplicationError("Not yet")
    return perdure.info().attempt


@perdure.workflow
async def sleeper() -> None:
    await asyncio.sleep(3600)


@perdure.workflow
async def collect(count: int) -> list[Any]:
    return [await message.receive() for _ in range(count)]


@perdure.workflow
async def relay(received: list[Any], count: int) -> list[Any]:
    """Like `collect`, but continues as new after each."""
    received += [await message.receive(), *message.drain()]
    if len(received) < count:
        perdure.continue_as_new(received, count)
    return received


@perdure.workflow
async def careful(ledger: str) -> None:
    """Its clean-up waits for a signal."""
    try:
        await asyncio.sleep(3600)
    finally:
        await message.receive()
        await note(ledger, "cleaned up")


@perdure.workflow
async def many_steps(count: int) -> int:
    return sum([await echo(1) for _ in range(count)])


@perdure.workflow
async def repeat(text: str, count: int) -> str:
    return text * count
