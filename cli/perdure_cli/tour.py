"""`perdure tour`: runs one workflow through the real roles, and explains each event of its history."""

import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

import perdure
from perdure_model.presentation.events import event_name
from perdure_protocol.endpoint import Call, Endpoint, Request, Response, Routes
from perdure_protocol.errors import CallError
from perdure_protocol.proto.roles_pb2 import Partition
from perdure_protocol.stream.client import StreamEndpoint
from perdure_server.serve import serve
from perdure_server.settings import Settings

Say = Callable[[str], None]
# Receives each call between roles, and each answer, with a heading.
Tap = Callable[[str, Message], None]

_QUEUE = "greetings"

# History writes every event. For each, this gives the role whose call caused it, and why.
_CAUSES = {
    "WorkflowExecutionStarted": ("Frontend", "passed the client's start to the host that owns the shard"),
    "WorkflowTaskScheduled": ("History", "added a transfer task to the same commit"),
    "WorkflowTaskStarted": ("Matching", "paired the task with a worker's poll"),
    "WorkflowTaskCompleted": ("Worker", "ran the workflow's code, and answered with commands"),
    "ActivityTaskScheduled": ("Worker", "asked for greet('Ada')"),
    "ActivityTaskStarted": ("Matching", "paired the activity with a poll; the event is written with the outcome"),
    "ActivityTaskCompleted": ("Worker", "ran greet; a replay will read this result, and not run it again"),
    "WorkflowExecutionCompleted": ("Worker", "returned the result; a summary goes to the read model"),
}


@perdure.activity
async def greet(name: str) -> str:
    return f"Hello, {name}"


@perdure.workflow
async def hello(name: str) -> str:
    return await greet(name)


async def tour(say: Say, *, wire: bool) -> None:
    listening = False

    def tap(heading: str, message: Message) -> None:
        if listening:
            say(f"{heading}\n    {json.dumps(MessageToDict(message))}\n")

    async with AsyncExitStack() as stack:
        settings = Settings(listen="127.0.0.1:0", data_dir=Path(stack.enter_context(tempfile.TemporaryDirectory())))
        server = await stack.enter_async_context(serve(settings, intercept=partial(_TappedRoutes, tap)))
        say(f"Frontend, History and Matching are serving on {server.address}, with the embedded store.\n")
        stream = StreamEndpoint(server.address)
        stack.push_async_callback(stream.close)
        listening = wire
        # Before any worker polls, since History would hand the first task straight to a waiting poll.
        caller = perdure.Client(_TappedEndpoint(tap, "Client", "Frontend", stream))
        handle = await caller.start(hello, "Ada", id="hello-ada", task_queue=_QUEUE)
        # Two workers, so that the activity goes through Matching and not by the fast path.
        client = perdure.Client(_TappedEndpoint(tap, "Worker", "Frontend", stream))
        for worker in (
            perdure.Worker(
                client, task_queue=_QUEUE, workflows=[hello], only="workflows", workflow_slots=2, replay_gate=False
            ),
            perdure.Worker(client, task_queue=_QUEUE, activities=[greet], only="activities", activity_slots=1),
        ):
            await stack.enter_async_context(worker)
        result = await handle.result()
        listening = False
        history = await handle.history()

    for event in history.events:
        name = event_name(event)
        role, why = _CAUSES.get(name, ("History", ""))
        say(f"{event.event_id:3}  {name:27} {role:9} {why}".rstrip())
    say(f"\nResult: {json.dumps(result)}")


@dataclass
class _TappedEndpoint:
    tap: Tap
    caller: str
    callee: str
    endpoint: Endpoint

    async def call(self, call: Call[Request, Response], request: Request) -> Response:
        self.tap(f"{self.caller} -> {self.callee}: {call.name}", request)
        try:
            response = await self.endpoint.call(call, request)
        except CallError as error:
            self.tap(f"{self.caller} <- {self.callee}: {call.name} refused", error.to_status())
            raise
        self.tap(f"{self.caller} <- {self.callee}: {call.name}", response)
        return response


class _TappedRoutes:
    def __init__(self, tap: Tap, role: str, routes: Routes) -> None:
        self._tapped = partial(_TappedEndpoint, tap, role.title())
        self._routes = routes

    def history(self, namespace: str, workflow_id: str) -> Endpoint:
        return self._tapped("History", self._routes.history(namespace, workflow_id))

    def matching(self, partition: Partition) -> Endpoint:
        return self._tapped("Matching", self._routes.matching(partition))

    def history_hosts(self) -> Sequence[Endpoint]:
        return [self._tapped("History", host) for host in self._routes.history_hosts()]

    def matching_hosts(self) -> Sequence[Endpoint]:
        return [self._tapped("Matching", host) for host in self._routes.matching_hosts()]
