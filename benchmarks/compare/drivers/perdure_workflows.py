import perdure


@perdure.activity
async def increment(count: int) -> int:
    return count + 1


@perdure.workflow
async def count_to(steps: int) -> int:
    count = 0
    while count < steps:
        count = await increment(count)
    return count
