"""ADDRESS: an unmodified temporalio client and worker, with its sandbox off and many pollers."""

import asyncio
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.compare.load import drive

QUEUE = "benchmark-sdk"


@activity.defn
async def increment(count: int) -> int:
    return count + 1


@workflow.defn
class CountTo:
    @workflow.run
    async def run(self, steps: int) -> int:
        count = 0
        while count < steps:
            count = await workflow.execute_activity(increment, count, start_to_close_timeout=timedelta(minutes=1))
        return count


async def main(address):
    client = await Client.connect(address)
    async with Worker(
        client,
        task_queue=QUEUE,
        workflows=[CountTo],
        activities=[increment],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_workflow_tasks=256,
        max_concurrent_activities=512,
        max_concurrent_workflow_task_polls=16,
        max_concurrent_activity_task_polls=16,
    ):
        await drive(lambda id, steps: client.execute_workflow(CountTo.run, steps, id=id, task_queue=QUEUE))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
