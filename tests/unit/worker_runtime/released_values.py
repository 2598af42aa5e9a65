"""A workflow whose values changed on the way, with a worker of format 1. `released/lossy-values.json` is its history.

It was recorded with that release installed, by `python released_values.py > released/lossy-values.json`.
"""

import asyncio
import dataclasses
import math
import random
from datetime import UTC, datetime
from typing import Any

from google.protobuf.json_format import MessageToJson
from pydantic import BaseModel, Field, SecretStr

import perdure
from perdure.testing import Environment


class Settings(BaseModel):
    dry_run: bool = Field(False, serialization_alias="dryRun")
    ceiling: float | None = None
    phrase: SecretStr | None = None
    # Reading a value back would use up one of the run's random numbers.
    nonce: float = Field(default_factory=lambda: random.random(), exclude=True)


@dataclasses.dataclass
class Payment:
    cents: int


@dataclasses.dataclass
class Refund(Payment):
    reason: str


done = perdure.Update[[], Payment]("done")


@perdure.activity
async def take(settings: Settings, payment: Payment, untyped: Any) -> None: ...


@perdure.activity
async def give() -> tuple[Settings, Payment, bytes | str]:
    return Settings(dry_run=True, ceiling=math.inf), Refund(5, "broken"), "abcd"


@perdure.workflow
async def lossy(payment: Payment) -> None:
    await take(Settings(dry_run=True, phrase="made-up"), Refund(5, "broken"), {1: (2, 3)})
    perdure.upsert_memo({"at": datetime(2030, 1, 1, tzinfo=UTC)})
    settings, payment, text = await give()
    assert (settings.dry_run, settings.ceiling, payment, text) == (False, None, Payment(5), b"i\xb7\x1d")
    try:
        await take(settings, payment, object())
    except perdure.PayloadError:
        # The name of an activity is compared on replay, so this shows that the same random number came.
        drawn = asyncio.create_task(perdure.activity_named(f"drawn-{random.random()}", task_queue="none")())
    finished = asyncio.Event()

    @done.handler
    def finish() -> Payment:
        finished.set()
        return Refund(5, "broken")

    await finished.wait()
    assert not drawn.done()
    perdure.continue_as_new(Settings(phrase="made-up"), task_queue="none")


async def record() -> None:
    async with Environment() as env:
        env.client.connection.identity = "recorder"
        await env.serve(lossy, take, give)
        handle = await env.start(lossy, Refund(5, "broken"))
        async for status in handle.watch():
            if any(activity.name.startswith("drawn") for activity in status.activities):
                break
        await handle.update(done)
        print(MessageToJson(await env.client.handle(handle.id, run_id=handle.run_id).history(), indent=None))


if __name__ == "__main__":
    asyncio.run(record())
