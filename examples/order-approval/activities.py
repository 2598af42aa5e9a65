"""The activities that order.yaml calls. A dict stands in for the stock database."""

import perdure

reservations: dict[str, list[str]] = {}


@perdure.activity
async def reserve(items: list[str]) -> None:
    # Keyed by the order, so that a retry reserves nothing twice.
    reservations[perdure.activity_info().workflow_id] = items


@perdure.activity
async def release(items: list[str]) -> None:
    # A compensation also runs for a step that never took effect.
    reservations.pop(perdure.activity_info().workflow_id, None)


@perdure.activity
async def ship(item: str) -> str:
    return f"parcel-{item}"
