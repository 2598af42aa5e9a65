"""An activity that calls a service over HTTP. The service, at PAYMENTS_URL, knows nothing of Perdure."""

import os

import aiohttp
from pydantic import BaseModel

import perdure


class Receipt(BaseModel):
    id: str
    cents: int


@perdure.activity(timeout=30, retry=perdure.RetryPolicy(max_attempts=10))
async def take_payment(account: str, cents: int) -> Receipt:
    url = f"{os.environ['PAYMENTS_URL']}/payments"
    # The same key in every attempt, so that the service can tell a retry from a second payment.
    headers = {"Idempotency-Key": perdure.activity_info().idempotency_key}
    async with aiohttp.request("POST", url, json={"account": account, "cents": cents}, headers=headers) as response:
        if 400 <= response.status < 500 and response.status not in (408, 429):
            raise perdure.ApplicationError(await response.text(), type="PaymentRefused", non_retryable=True)
        response.raise_for_status()
        return Receipt.model_validate(await response.json())


@perdure.workflow
async def pay(account: str, cents: int) -> Receipt:
    return await take_payment(account, cents)
