"""DATABASE_URL: DBOS, called in process and with no queue, which is its fastest form."""

import asyncio
import sys

from dbos import DBOS, SetWorkflowID

from benchmarks.compare.load import drive


@DBOS.step()
async def increment(count: int) -> int:
    return count + 1


@DBOS.workflow()
async def count_to(steps: int) -> int:
    count = 0
    while count < steps:
        count = await increment(count)
    return count


async def execute(id, steps):
    with SetWorkflowID(id):
        return await count_to(steps)


if __name__ == "__main__":
    DBOS(config={"name": "benchmark", "system_database_url": sys.argv[1], "log_level": "ERROR"})
    DBOS.launch()
    asyncio.run(drive(execute))
    DBOS.destroy()
