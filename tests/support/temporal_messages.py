"""Temporal's commands and payloads, for tests that play the worker by hand. Numbers for durations are seconds."""

import json
from datetime import timedelta

from google.protobuf.any_pb2 import Any
from temporalio.api.command.v1 import Command
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.enums.v1 import CommandType, EventType
from temporalio.api.failure.v1 import Failure
from temporalio.api.protocol.v1 import Message
from temporalio.api.update.v1 import Acceptance, Rejection, Request, Response


def payload(value):
    return Payload(metadata={"encoding": b"json/plain"}, data=json.dumps(value).encode())


def payloads(value):
    return Payloads(payloads=[payload(value)])


def value_of(wrapped):
    return json.loads(wrapped.payloads[0].data)


def error(message="Boom", **info):
    return Failure(message=message, application_failure_info=with_durations(info))


def with_durations(fields):
    def convert(name, value):
        if isinstance(value, dict):
            return with_durations(value)
        return timedelta(seconds=value) if name.endswith(("_timeout", "_interval", "_delay")) else value

    return {name: convert(name, value) for name, value in fields.items() if value is not None}


def names(events):
    """Event types in one line. `Workflow` is left off the front, so `TaskStarted` is a workflow task's."""
    words = (EventType.Name(event.event_type).removeprefix("EVENT_TYPE_").split("_") for event in events)
    return " ".join("".join(map(str.title, each)).removeprefix("Workflow") for each in words)


def attributes(event):
    return getattr(event, event.WhichOneof("attributes"))


def command(kind, **fields):
    type_ = CommandType.Value(f"COMMAND_TYPE_{kind.upper()}")
    return Command(command_type=type_, **{f"{kind}_command_attributes": with_durations(fields)})


def schedule_activity(id="a", **fields):
    defaults = {"activity_type": {"name": "work"}, "start_to_close_timeout": 60}
    return command("schedule_activity_task", activity_id=id, **defaults | fields)


def cancel_activity(scheduled_event_id):
    return command("request_cancel_activity_task", scheduled_event_id=scheduled_event_id)


def start_timer(id="t", seconds=60):
    return command("start_timer", timer_id=id, start_to_fire_timeout=seconds)


def cancel_timer(id="t"):
    return command("cancel_timer", timer_id=id)


def marker(name="note", **fields):
    return command("record_marker", marker_name=name, **fields)


def start_child(id="child", **fields):
    defaults = {"workflow_type": {"name": "child"}, "workflow_task_timeout": 120}
    return command("start_child_workflow_execution", workflow_id=id, **defaults | fields)


def signal_other(id, name="poke", **fields):
    return command("signal_external_workflow_execution", execution={"workflow_id": id}, signal_name=name, **fields)


def cancel_other(id):
    return command("request_cancel_external_workflow_execution", workflow_id=id)


def call_operation(**fields):
    defaults = {"endpoint": "bank", "service": "Accounts", "operation": "debit"}
    return command("schedule_nexus_operation", **defaults | fields)


def cancel_operation(scheduled_event_id):
    return command("request_cancel_nexus_operation", scheduled_event_id=scheduled_event_id)


def complete_workflow(result=None):
    return command("complete_workflow_execution", result=payloads(result))


def fail_workflow(failure=None):
    return command("fail_workflow_execution", failure=failure or error())


def continue_as_new(**fields):
    return command("continue_as_new_workflow_execution", **fields)


def update_request(id, **fields):
    return Request(meta={"update_id": id}, input={"name": "change"}, **fields)


def accept(id):
    return _message(id, Acceptance(accepted_request_message_id=f"{id}/request"))


def reject(id):
    return _message(id, Rejection(rejected_request_message_id=f"{id}/request", failure=error("Not allowed")))


def respond(id, result=None):
    return _message(id, Response(meta={"update_id": id}, outcome={"success": payloads(result)}))


def here(message):
    """The command that says where, among the others, a message's event goes."""
    return command("protocol_message", message_id=message.id)


def _message(update_id, body):
    packed = Any()
    packed.Pack(body)
    return Message(id=f"{update_id}/{type(body).__name__}", protocol_instance_id=update_id, body=packed)
