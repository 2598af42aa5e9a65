"""An order saga: if a step fails, or the run is cancelled, what was done is undone in reverse order."""

from contextlib import AsyncExitStack
from decimal import Decimal

from pydantic import BaseModel

import perdure


class Order(BaseModel):
    id: str
    total: Decimal
    address: str


@perdure.activity
async def reserve(order: Order) -> None:
    perdure.logger.info("Reserved stock for %s", order.id)


@perdure.activity
async def release(order: Order) -> None:
    perdure.logger.info("Released the stock of %s", order.id)


@perdure.activity
async def charge(order: Order) -> None:
    # An activity can run twice. A payment provider that is given this key charges once.
    perdure.logger.info("Charged %s with the key %s", order.total, perdure.activity_info().idempotency_key)


@perdure.activity
async def refund(order: Order) -> None:
    perdure.logger.info("Refunded whatever was charged for %s", order.id)


@perdure.activity(retry=perdure.RetryPolicy(max_attempts=5))
async def ship(order: Order) -> str:
    if not order.address:
        raise perdure.ApplicationError("The order has no address", non_retryable=True)
    return f"parcel-{order.id}"


@perdure.workflow
async def place_order(order: Order) -> str:
    async with AsyncExitStack() as undo:
        # Each undo is noted before its step, since a step that timed out may still have taken effect.
        undo.push_async_callback(release, order)
        await reserve.options(cancellation="wait")(order)
        undo.push_async_callback(refund, order)
        await charge.options(cancellation="wait")(order)
        parcel = await ship(order)
        undo.pop_all()
    return parcel
