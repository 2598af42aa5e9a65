"""Validates, accepts and answers a run's updates."""

import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message as Body
from temporalio.api.command.v1 import Command
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.protocol.v1 import Message
from temporalio.api.update.v1 import Acceptance, Rejection, Request, Response

from perdure.failures import ApplicationError, invalid_input, write_failure
from perdure.middleware import around
from perdure.payloads import PayloadError
from perdure.replay.commands import MESSAGE
from perdure.replay.errors import NondeterminismError
from perdure.replay.instance import WorkflowInstance, in_update
from perdure.replay.lifecycle import WorkflowCode, failure_in

Result = TypeVar("Result")

_NO_MIDDLEWARE = contextlib.nullcontext()


def read_only(run: WorkflowInstance, function: Callable[..., Result], *args: Any) -> Result:
    """Runs a query handler or a validator. Its exceptions go to the caller, and do not stall the run."""
    run.read_only = True
    try:
        return function(*args)
    finally:
        run.read_only = False
        run.read_only_random = None
        run.loop.fault = None


class Updates:
    def __init__(self, run: WorkflowInstance, workflow: WorkflowCode) -> None:
        self._run = run
        self._workflow = workflow
        # To send with the current task's commands.
        self.messages: list[Message] = []

    def offer(self, messages: Sequence[Message]) -> None:
        """Accepts or rejects each new update, after those that a reset has reapplied."""
        run = self._run
        new = [message for message in messages if message.protocol_instance_id not in run.reapplied]
        self._offer_reapplied()
        for message in new:
            if run.closing is None and not run.postponing:
                request = Request()
                message.body.Unpack(request)
                self._accept_or_reject(message, request)
                self._offer_reapplied()

    def replay(self, accepted: Sequence[HistoryEvent]) -> None:
        run = self._run
        for event in accepted:
            each = event.workflow_execution_update_accepted_event_attributes
            id = each.protocol_instance_id
            self._begin(id, run.reapplied.pop(id, each.accepted_request), Acceptance())
        # A reapplied update that had a handler in this task, and was not accepted, was rejected.
        for id in self._reapplied_with_handler():
            del run.reapplied[id]

    def _reapplied_with_handler(self) -> list[str]:
        return [id for id, request in self._run.reapplied.items() if request.input.name in self._run.updates]

    def _offer_reapplied(self) -> None:
        run = self._run
        while ids := self._reapplied_with_handler():
            for id in ids:
                if run.closing:
                    return
                self._accept_or_reject(Message(id=f"{id}/request", protocol_instance_id=id), run.reapplied.pop(id))

    def _accept_or_reject(self, message: Message, request: Request) -> None:
        id = message.protocol_instance_id
        try:
            read_only(self._run, self._validate, request)
        except Exception as error:
            rejection = Rejection(
                rejected_request_message_id=message.id,
                rejected_request_sequencing_event_id=message.event_id,
                rejected_request=request,
            )
            write_failure(error, rejection.failure)
            self._add_message(id, "reject", rejection)
            return
        acceptance = Acceptance(
            accepted_request_message_id=message.id,
            accepted_request_sequencing_event_id=message.event_id,
            accepted_request=request,
        )
        self._begin(id, request, acceptance)

    def _begin(self, id: str, request: Request, acceptance: Acceptance) -> None:
        run = self._run
        if request.input.name not in run.updates:
            raise NondeterminismError(
                f"The history has the update {request.input.name}, but the code has no handler for it at that point."
            )
        self._record(id, "accept", acceptance)
        run.updates_running += 1
        run.loop.create_task(self._handle(id, request), context=contextvars.Context())
        run.loop.drain()

    def _validate(self, request: Request) -> None:
        run, name = self._run, request.input.name
        if name not in run.updates:
            known = ", ".join(run.updates) or "none"
            raise ApplicationError(f"The workflow has no update {name}. It has: {known}.", type="UnknownUpdate")
        try:
            args = run.updates[name].signature.decode(request.input.args)
        except PayloadError as error:
            raise invalid_input(error) from None
        validator = run.validators.get(name)
        returned = validator(*args) if validator else None
        if inspect.iscoroutine(returned):
            returned.close()
            raise TypeError("A validator cannot wait, so it must be a plain `def`.")

    async def _handle(self, id: str, request: Request) -> None:
        run = self._run
        in_update.set(True)
        signature, function = run.updates[request.input.name]
        response = Response(meta=request.meta)
        try:
            with self._around(request) if run.middleware else _NO_MIDDLEWARE:
                result = function(*signature.decode(request.input.args))
                if inspect.isawaitable(result):
                    result = await result
            signature.result.append(result, response.outcome.success)
        except BaseException as error:
            if run.discarded:
                return
            failure = error if isinstance(error, asyncio.CancelledError) else failure_in(error, run, self._workflow)
            if failure is None:
                return
            write_failure(failure, response.outcome.failure)
        finally:
            run.updates_running -= 1
        self._record(id, "complete", response)

    def _around(self, request: Request) -> "contextlib.ExitStack[None]":
        run = self._run
        return around(run.middleware, "handle_update", request.input.name, run.workflow_id, request.input.header)

    def _record(self, id: str, stage: str, body: Body) -> None:
        command = Command(command_type=MESSAGE)
        command.protocol_message_command_attributes.message_id = f"{id}/{stage}"
        self._run.issue(command)
        if not self._run.replaying:
            self._add_message(id, stage, body)

    def _add_message(self, id: str, stage: str, body: Body) -> None:
        message = Message(id=f"{id}/{stage}", protocol_instance_id=id)
        message.body.Pack(body)
        self.messages.append(message)
