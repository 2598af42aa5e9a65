"""Runs a workflow with no server, and builds the history that a server would write."""

from google.protobuf import json_format
from temporalio.api.common.v1 import Payloads, WorkflowExecution
from temporalio.api.enums.v1 import CommandType, EventType
from temporalio.api.history.v1 import History

from perdure.catalog import Catalog
from perdure.payloads import ANY, encode_all
from perdure.replay.commands import BY_EVENT

START_TIME = 1_800_000_000

_EVENT_FOR = {kind.command: event for event, kind in BY_EVENT.items()}
_EVENT_FOR[CommandType.COMMAND_TYPE_RECORD_MARKER] = EventType.EVENT_TYPE_MARKER_RECORDED


def payloads(*values):
    encoded = Payloads()
    encode_all(values, encoded)
    return encoded


class Recorder:
    def __init__(self, workflow, *args, run_id="run-1"):
        self.history = History()
        self.seconds = START_TIME
        # Activities' names and timers, by the id of the event that began each.
        self.activities = {}
        self.timers = {}
        self.closing = None
        self.catalog = Catalog([workflow])
        started = self.add(
            "workflow_execution_started",
            workflow_type={"name": workflow.name},
            task_queue={"name": "queue"},
            workflow_id="recorded",
            original_execution_run_id=run_id,
            input=payloads(*args),
        )
        self.executor = self.catalog.executor(
            "default", WorkflowExecution(workflow_id="recorded", run_id=run_id), started
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.executor.discard()

    @property
    def result(self):
        assert self.closing.HasField("complete_workflow_execution_command_attributes"), self.closing
        return ANY.decode_first(self.closing.complete_workflow_execution_command_attributes.result)

    def add(self, name, **attributes):
        return self.history.events.add(
            event_id=len(self.history.events) + 1,
            event_type=f"EVENT_TYPE_{name.upper()}",
            event_time={"seconds": self.seconds, "nanos": 123_456_789},
            **{f"{name}_event_attributes": attributes},
        )

    def task(self):
        """Runs a workflow task, and returns its commands in words."""
        self.add("workflow_task_scheduled")
        self.add("workflow_task_started")
        self.executor.run_task(self.history.events)
        self.add("workflow_task_completed")
        words = [self._record(step.command) for step in self.executor.pending]
        if closing := self.executor.run.closing:
            self.closing = closing.command
        self.executor.confirm()
        return words

    def complete(self, activity, result=None):
        id = self._take(activity)
        self.add("activity_task_completed", scheduled_event_id=id, result=payloads(result))
        return self

    def fail(self, activity, message="It broke"):
        failure = {"message": message, "application_failure_info": {"type": "Broken"}}
        self.add("activity_task_failed", scheduled_event_id=self._take(activity), failure=failure)
        return self

    def fire(self, timer=None):
        id = timer or min(self.timers, key=self.timers.get)
        self.seconds = max(self.seconds, self.timers.pop(id))
        self.add("timer_fired", started_event_id=id)
        return self

    def signal(self, name, *values):
        self.add("workflow_execution_signaled", signal_name=name, input=payloads(*values))
        return self

    def cancel(self):
        self.add("workflow_execution_cancel_requested")
        return self

    def _take(self, activity):
        id = (
            activity
            if isinstance(activity, int)
            else next(id for id, name in self.activities.items() if name == activity)
        )
        del self.activities[id]
        self.add("activity_task_started", scheduled_event_id=id)
        return id

    def _record(self, command):
        asked = getattr(command, command.WhichOneof("attributes"))
        name = EventType.Name(_EVENT_FOR[command.command_type]).removeprefix("EVENT_TYPE_").lower()
        event = self.add(name)
        recorded = getattr(event, f"{name}_event_attributes")
        json_format.ParseDict(json_format.MessageToDict(asked), recorded, ignore_unknown_fields=True)
        match name:
            case "activity_task_scheduled":
                self.activities[event.event_id] = asked.activity_type.name
                return asked.activity_type.name
            case "activity_task_cancel_requested":
                return f"cancel {self.activities[asked.scheduled_event_id]}"
            case "timer_started":
                self.timers[event.event_id] = self.seconds + asked.start_to_fire_timeout.seconds
                return f"timer {asked.start_to_fire_timeout.ToNanoseconds() / 1e9:g}"
            case "timer_canceled":
                events = self.history.events
                del self.timers[
                    next(
                        id
                        for id in self.timers
                        if events[id - 1].timer_started_event_attributes.timer_id == asked.timer_id
                    )
                ]
                return "cancel timer"
        return name.removeprefix("workflow_execution_")
