import asyncio
import json
import uuid

import pytest
import yaml
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest, StartWorkflowExecutionRequest

import perdure
from perdure_model.definition import DefinitionSpec, prepare_start, step_summary
from perdure_model.presentation.outcome import read_status
from perdure_model.presentation.status import summarize_status
from perdure_protocol import calls
from tests.support.processes import eventually

QUEUE = "definitions"


def spec(text):
    return DefinitionSpec.model_validate({"taskQueue": QUEUE, **yaml.safe_load(text)})


class Engine:
    """Starts definitions as the operator does, and serves them with a few activities that say what happened."""

    def __init__(self, client):
        self.client = client
        self.log = []
        self.gates = {}
        self.running = self.most_running = 0

    def gate(self, name):
        return self.gates.setdefault(name, asyncio.Event())

    def activities(self):
        @perdure.activity
        async def note(value=None):
            self.log.append(value)
            return value

        @perdure.activity
        async def add(a, b):
            return a + b

        @perdure.activity
        async def refuse(value, times=1000):
            self.log.append(f"refused {value}")
            if self.log.count(f"refused {value}") <= times:
                raise ValueError(f"no {value}")
            return value

        @perdure.activity
        async def hold(name):
            self.log.append(f"holding {name}")
            self.running += 1
            self.most_running = max(self.most_running, self.running)
            try:
                await self.gate(name).wait()
            except asyncio.CancelledError:
                self.log.append(f"stopped {name}")
                raise
            finally:
                self.running -= 1
            return name

        return [note, add, refuse, hold]

    async def start(self, text, input=None, others=None, **fields):
        id = str(uuid.uuid4())
        request = StartWorkflowExecutionRequest(namespace="default", workflow_id=id, request_id=id, **fields)
        if input is not None:
            request.input.payloads.add(metadata={"encoding": b"json/plain"}, data=json.dumps(input).encode())
        prepare_start(request, "example", spec(text), {name: spec(each) for name, each in (others or {}).items()})
        await self.client.connection.call(calls.START, request)
        return self.client.handle(id)

    async def run(self, text, input=None, **options):
        return await self.result(await self.start(text, input, **options))

    async def result(self, handle):
        """Also checks that the run replays."""
        try:
            return await asyncio.wait_for(handle.result(), 120)
        finally:
            assert (await handle.describe()).stalled is None
            for history in await self.histories(handle):
                perdure.check_replay(history, [])

    async def failure(self, handle):
        with pytest.raises(perdure.WorkflowFailed) as raised:
            await self.result(handle)
        return raised.value.cause

    async def histories(self, handle):
        """Of every run in the chain, newest first."""
        found = [await handle.history()]
        while earlier := found[-1].events[0].workflow_execution_started_event_attributes.continued_execution_run_id:
            found.append(await self.client.handle(handle.id, run_id=earlier).history())
        return found

    async def summary(self, handle, holds=lambda summary: True):
        async def published():
            summary = step_summary((await handle.describe()).raw.memo)
            return summary if summary and holds(summary) else None

        return await eventually(published)

    async def states(self, handle):
        return {step.name: step.state for step in (await self.summary(handle)).steps}

    async def status(self, handle):
        """As `perdure describe` and the resource have it."""
        return summarize_status(await self.run_status(handle), 0)

    async def run_status(self, handle):
        return await read_status(self.client.connection, "default", handle.id, "")

    async def sees(self, *entries):
        await eventually(lambda: all(entry in self.log for entry in entries), what=f"{entries} in {self.log}")


@perdure.workflow
async def shout(text):
    return text.upper()


@pytest.fixture
async def engine(server):
    async with await perdure.Client.connect(server.address) as client:
        engine = Engine(client)
        async with perdure.Worker(client, task_queue=QUEUE, workflows=[shout], activities=engine.activities(), grace=0):
            yield engine


async def reset(client, handle, event_id):
    """Returns the new run."""
    request = ResetWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_execution={"workflow_id": handle.id},
        workflow_task_finish_event_id=event_id,
        request_id=str(uuid.uuid4()),
    )
    return client.handle(handle.id, run_id=(await client.connection.call(calls.RESET, request)).run_id)


async def summaries(handle):
    """The paths of the steps in the run's history."""
    payloads = (event.user_metadata.summary.data for event in (await handle.history()).events)
    return [json.loads(data) for data in payloads if data]
