"""A Nexus caller and a Nexus handler, played by hand through Temporal's API, since Perdure's worker is neither."""

import asyncio
import contextlib
import json
import re

from temporalio.api.enums.v1 import WorkflowIdConflictPolicy

from perdure_operator.reconcilers.start_request import json_payloads
from perdure_protocol import calls, links
from perdure_protocol.calls import nexus
from perdure_protocol.errors import AlreadyExists, InvalidArgument, NotFound
from perdure_protocol.history_pages import history_events
from tests.support.temporal_messages import attributes, command, complete_workflow, names, payload, value_of

_ENDINGS = {f"NexusOperation{how}": how for how in ("Completed", "Failed", "Canceled", "TimedOut")}


async def listed_operations(client):
    request = nexus.LIST.request(namespace=client.namespace)
    return [each async for page in client.connection.pages(nexus.LIST, request) for each in page.operations]


class NexusWorker:
    """Its workflow calls each operation in its input, and returns their outcomes.

    An operation is a dict. With `workflow` and `arguments`, that workflow backs it, under the id `backing_id`.
    Otherwise it echoes `value`. Its first `failures` requests fail, and with `cancel` the caller cancels it.
    """

    def __init__(self, client, name, backing_queue):
        self.queue = self.endpoint = re.sub("[^a-zA-Z0-9]", "-", f"nexus-{name}-0")
        self.backing_id = f"{name}/backing"
        # The first run of each workflow that the handler has started.
        self.started = {}
        self._client = client
        self._backing_queue = backing_queue
        self._failures = {}
        self._handling = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def serving(self):
        target = {"worker": {"namespace": self._client.namespace, "task_queue": self.queue}}
        request = nexus.CREATE_ENDPOINT.request(spec={"name": self.endpoint, "target": target})
        # The request may be sent twice.
        with contextlib.suppress(AlreadyExists):
            await self._client.connection.call(nexus.CREATE_ENDPOINT, request)
        loops = [
            asyncio.ensure_future(self._serve(calls.POLL_WORKFLOW_TASK, self._decide)),
            asyncio.ensure_future(self._serve(calls.POLL_NEXUS_TASK, self._handle)),
        ]
        for loop in loops:
            # This reports a loop that has failed, which would otherwise only leave the scenario waiting.
            loop.add_done_callback(lambda ended: ended.cancelled() or ended.result())
        try:
            yield
            # A handler that is starting a workflow must learn its run id.
            await self._handling.acquire()
        finally:
            for loop in loops:
                loop.cancel()

    async def _serve(self, poll, answer):
        request = poll.request(namespace=self._client.namespace, task_queue={"name": self.queue})
        while True:
            # A task may have expired, or a host may not know the endpoint yet. Either way it is sent again.
            with contextlib.suppress(NotFound, InvalidArgument):
                task = await self._client.connection.call(poll, request, "forever")
                if task.task_token:
                    await answer(task)

    def _ask(self, call, **fields):
        return self._client.connection.call(call, call.request(namespace=self._client.namespace, **fields))

    async def _decide(self, task):
        events = list(task.history.events)
        if task.next_page_token:
            rest = history_events(
                self._client.connection, self._client.namespace, task.workflow_execution, task.next_page_token
            )
            events += [event async for event in rest]
        await self._ask(calls.COMPLETE_WORKFLOW_TASK, task_token=task.task_token, commands=self._commands(events))

    def _commands(self, events):
        operations = value_of(attributes(events[0]).input)
        scheduled = [event.event_id for event in events if names([event]) == "NexusOperationScheduled"]
        if not scheduled:
            call = {"endpoint": self.endpoint, "service": "service", "operation": "operation"}
            return [command("schedule_nexus_operation", input=payload(each), **call) for each in operations]
        outcomes, canceled = {}, set()
        for event in events:
            kind, details = names([event]), attributes(event)
            if kind == "NexusOperationCancelRequested":
                canceled.add(details.scheduled_event_id)
            elif how := _ENDINGS.get(kind):
                outcomes[details.scheduled_event_id] = json.loads(details.result.data) if how == "Completed" else how
        if len(outcomes) == len(scheduled):
            return [complete_workflow([outcomes[id] for id in scheduled])]
        return [
            command("request_cancel_nexus_operation", scheduled_event_id=id)
            for id, operation in zip(scheduled, operations, strict=True)
            if operation.get("cancel") and id not in canceled and id not in outcomes
        ]

    async def _handle(self, task):
        async with self._handling:
            if task.request.HasField("cancel_operation"):
                await self._client.handle(task.request.cancel_operation.operation_token).cancel()
                await self._ask(nexus.COMPLETE_TASK, task_token=task.task_token, response={"cancel_operation": {}})
                return
            start = task.request.start_operation
            operation = json.loads(start.payload.data)
            self._failures[start.request_id] = count = self._failures.get(start.request_id, 0) + 1
            if count <= operation.get("failures", 0):
                failure = {"message": "Not yet", "nexus_handler_failure_info": {"type": "INTERNAL"}}
                await self._ask(nexus.FAIL_TASK, task_token=task.task_token, failure=failure)
                return
            if "workflow" in operation:
                answer = {"async_success": await self._start_workflow(start, operation)}
            else:
                answer = {"sync_success": {"payload": payload(operation["value"])}}
            await self._ask(nexus.COMPLETE_TASK, task_token=task.task_token, response={"start_operation": answer})

    async def _start_workflow(self, start, operation):
        started = await self._ask(
            calls.START,
            workflow_id=self.backing_id,
            workflow_type={"name": operation["workflow"]},
            task_queue={"name": self._backing_queue},
            input=json_payloads(operation["arguments"]),
            retry_policy={"maximum_attempts": 5} if operation["workflow"] == "retried" else None,
            request_id=start.request_id,
            completion_callbacks=[{"nexus": {"url": start.callback, "header": dict(start.callback_header)}}],
            links=links.from_urls(start.links),
            workflow_id_conflict_policy=WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING,
            on_conflict_options={"attach_request_id": True, "attach_completion_callbacks": True},
        )
        self.started[started.run_id] = self.backing_id
        return {"operation_token": self.backing_id, "links": [links.to_url(started.link)]}
