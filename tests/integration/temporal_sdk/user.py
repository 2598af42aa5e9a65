"""Someone who has only Temporal's SDK: its client, its worker, and its raw calls to play a worker by hand."""

import contextlib
import uuid
from datetime import timedelta

import pytest
from temporalio.api.workflowservice import v1 as api
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from tests.support.processes import eventually
from tests.support.temporal_messages import names, with_durations

# No test waits for this, however busy the machine.
LONG = timedelta(minutes=2)


def unique():
    return uuid.uuid4().hex


class User:
    def __init__(self, client):
        self.client = client
        self.queue = unique()

    def start(self, workflow="by-hand", *args, **options):
        defaults = {"id": unique(), "task_queue": self.queue, "task_timeout": LONG}
        return self.client.start_workflow(workflow, args=args, **defaults | options)

    async def run(self, workflow, *args, **options):
        return await (await self.start(workflow, *args, **options)).result()

    def worker(self, *workflows, **options):
        defaults = {"task_queue": self.queue, "workflow_runner": UnsandboxedWorkflowRunner()}
        # The SDK takes two seconds without a yield for a deadlock, which a busy machine can cause.
        return Worker(self.client, workflows=workflows, debug_mode=True, **defaults | options)

    def call(self, name, *, timeout=None, **fields):
        request = getattr(api, f"{name.title().replace('_', '')}Request")
        method = getattr(self.client.workflow_service, name)
        return method(request(**{"namespace": self.client.namespace} | with_durations(fields)), timeout=timeout)

    def take_task(self, **fields):
        return self.call("poll_workflow_task_queue", **{"task_queue": {"name": self.queue}} | fields)

    def take_activity(self, **fields):
        return self.call("poll_activity_task_queue", **{"task_queue": {"name": self.queue}} | fields)

    def finish(self, task, *commands, **fields):
        return self.call("respond_workflow_task_completed", task_token=task.task_token, commands=commands, **fields)

    def complete_activity(self, task, **fields):
        return self.call("respond_activity_task_completed", task_token=task.task_token, **fields)

    async def started(self, *commands, **options):
        """A run whose first task was answered by hand, with these commands."""
        handle = await self.start(**options)
        await self.finish(await self.take_task(), *commands)
        return handle


def execution(handle):
    return {"workflow_id": handle.id}


async def history(handle):
    return names((await handle.fetch_history()).events)


async def until_event(handle, name, count=1):
    async def written():
        return (await history(handle)).split().count(name) >= count

    await eventually(written, what=name)


async def before_deadline(long_poll):
    """The answer to a long poll with a short deadline. On a busy machine it may take a few tries to come in time."""

    async def answered():
        with contextlib.suppress(RPCError):
            return [await long_poll(timeout=timedelta(seconds=2))]

    return (await eventually(answered))[0]


async def status(handle):
    return (await handle.describe()).status.name


async def cause_of_failure(result):
    with pytest.raises(WorkflowFailureError) as failure:
        await result
    return failure.value.cause


@contextlib.contextmanager
def refused(code, match=None):
    with pytest.raises(RPCError, match=match) as refusal:
        yield refusal
    assert refusal.value.status.name == code, refusal.value
