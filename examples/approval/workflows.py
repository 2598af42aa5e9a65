"""Waits for a person's decision, reminds them daily, and gives up after a week."""

import asyncio
from datetime import timedelta

from pydantic import BaseModel

import perdure

DAY = timedelta(days=1).total_seconds()


class Decision(BaseModel):
    approved: bool
    by: str


decision = perdure.Signal[Decision]("decision")
reminders = perdure.Query[[], int]("reminders")


@perdure.activity
async def notify(message: str) -> None:
    perdure.logger.info("%s", message)


@perdure.workflow
async def approve_expense(what: str) -> str:
    sent = 0
    reminders.handler(lambda: sent)
    await notify(f"Please decide on {what}")
    while True:
        try:
            async with asyncio.timeout(DAY):
                answer = await decision.receive()
            return f"{'approved' if answer.approved else 'rejected'} by {answer.by}"
        except TimeoutError:
            if sent == 6:
                return "expired"
            await notify(f"Still waiting for a decision on {what}")
            sent += 1
