"""An activity, a timer, a signal, an update and a query, and then a shutdown, on whichever SDK is installed."""

import asyncio
import faulthandler
import os
import sys
from datetime import timedelta
from importlib.util import find_spec

import temporalio
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

# Well under the minute that a poll lasts, which is how long a worker takes to stop if nothing ends its polls.
MAX_SHUTDOWN_SECONDS = 20


@activity.defn
async def greet(name: str) -> str:
    return f"Hello, {name}"


@workflow.defn
class Greeting:
    def __init__(self):
        self.name = ""
        self.released = False

    @workflow.run
    async def run(self) -> str:
        await workflow.wait_condition(lambda: self.released)
        await asyncio.sleep(0.01)
        return await workflow.execute_activity(greet, self.name, start_to_close_timeout=timedelta(minutes=1))

    @workflow.update
    def rename(self, name: str) -> int:
        self.name = name
        return len(name)

    @workflow.query
    def current_name(self) -> str:
        return self.name

    @workflow.signal
    def release(self) -> None:
        self.released = True


def nexus_options():
    """A Nexus service, in the releases that have them."""
    if not find_spec("nexusrpc"):
        return {}
    from nexusrpc.handler import StartOperationContext, service_handler, sync_operation

    @service_handler
    class Echo:
        @sync_operation
        async def echo(self, context: StartOperationContext, text: str) -> str:
            return text

    return {"nexus_service_handlers": [Echo()]}


async def main(address, name):
    client = await Client.connect(address)
    worker = Worker(
        client,
        task_queue=name,
        workflows=[Greeting],
        activities=[greet],
        workflow_runner=UnsandboxedWorkflowRunner(),
        debug_mode=True,
        **nexus_options(),
    )
    running = asyncio.create_task(worker.run())
    handle = await client.start_workflow(Greeting.run, id=name, task_queue=name)
    assert await handle.execute_update(Greeting.rename, "Ada") == 3
    assert await handle.query(Greeting.current_name) == "Ada"
    await handle.signal(Greeting.release)
    assert await handle.result() == "Hello, Ada"
    print("Stopping the worker.", file=sys.stderr, flush=True)
    faulthandler.dump_traceback_later(MAX_SHUTDOWN_SECONDS, exit=True)
    await worker.shutdown()
    await running
    print(f"{temporalio.__version__} works", flush=True)


asyncio.run(main(*sys.argv[1:]))
# In some releases the SDK's own threads can crash an interpreter that is finalizing.
os._exit(0)
