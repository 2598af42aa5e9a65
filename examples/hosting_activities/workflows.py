"""A workflow that calls the inventory service's activity. It shares no code with it, only a name and a queue."""

import perdure

reserve = perdure.activity_named("reserve", returns=int, task_queue="inventory", timeout=10)


@perdure.workflow
async def buy(item: str, count: int) -> str:
    return f"{await reserve(item, count)} {item} left"
