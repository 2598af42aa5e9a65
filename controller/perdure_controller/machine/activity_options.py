"""An activity's options, checked and completed with their defaults.

A workflow uses the same few sets of options over and over, so each set is resolved once and cached.
"""

import functools

from msgspec import Struct
from temporalio.api.command.v1 import ScheduleActivityTaskCommandAttributes as Command
from temporalio.api.enums.v1 import TaskQueueKind
from temporalio.api.history.v1 import ActivityTaskScheduledEventAttributes as Scheduled
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueResponse

from perdure_controller.machine import retries
from perdure_protocol.conversions import convert, duration, duration_ns
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.validation import UNSUPPORTED_AT_START, check_fields, check_name

_CACHE_SIZE = 2048
_MAX_CACHED_BYTES = 2048


class ResolvedActivityOptions(Struct, frozen=True):
    """Everything that an activity is scheduled with, except its id, input and header."""

    task_queue: str
    schedule_to_close: int
    schedule_to_start: int
    start_to_close: int
    heartbeat: int
    attributes: Scheduled
    # The options, serialized as fields of the scheduled event and of the poll response.
    event_fields: bytes
    task_fields: bytes


def from_command(command: Command, workflow_queue: str, run_timeout: int) -> ResolvedActivityOptions:
    """Raises InvalidArgument or Unimplemented."""
    shared = Command()
    shared.CopyFrom(command)
    shared.activity_id = ""
    shared.ClearField("input")
    shared.ClearField("header")
    options = shared.SerializeToString()
    resolve = _from_command if len(options) <= _MAX_CACHED_BYTES else _from_command.__wrapped__
    return resolve(options, workflow_queue, run_timeout)


def from_fact(options: bytes) -> ResolvedActivityOptions:
    resolve = _from_fact if len(options) <= _MAX_CACHED_BYTES else _from_fact.__wrapped__
    return resolve(options)


@functools.lru_cache(_CACHE_SIZE)
def _from_command(options: bytes, workflow_queue: str, run_timeout: int) -> ResolvedActivityOptions:
    command = Command.FromString(options)
    check_fields(command, UNSUPPORTED_AT_START)
    check_name("activity_type", command.activity_type.name)
    check_name("task_queue", command.task_queue.name, required=False)
    if not (duration_ns(command.start_to_close_timeout) or duration_ns(command.schedule_to_close_timeout)):
        raise InvalidArgument("A valid StartToClose or ScheduleToCloseTimeout is not set.")
    scheduled = convert(command, Scheduled)
    scheduled.task_queue.name = command.task_queue.name or workflow_queue
    scheduled.task_queue.kind = TaskQueueKind.TASK_QUEUE_KIND_NORMAL
    # Temporal's TypeScript SDK needs every timeout to be present, even as zero.
    scheduled.schedule_to_close_timeout.SetInParent()
    scheduled.schedule_to_start_timeout.SetInParent()
    scheduled.heartbeat_timeout.SetInParent()
    retries.fill_defaults(scheduled.retry_policy)
    _fill_timeouts(scheduled, run_timeout)
    return _from_fact.__wrapped__(scheduled.SerializeToString())


@functools.lru_cache(_CACHE_SIZE)
def _from_fact(options: bytes) -> ResolvedActivityOptions:
    scheduled = Scheduled.FromString(options)
    return ResolvedActivityOptions(
        task_queue=scheduled.task_queue.name,
        schedule_to_close=duration_ns(scheduled.schedule_to_close_timeout),
        schedule_to_start=duration_ns(scheduled.schedule_to_start_timeout),
        start_to_close=duration_ns(scheduled.start_to_close_timeout),
        heartbeat=duration_ns(scheduled.heartbeat_timeout),
        attributes=scheduled,
        event_fields=options,
        task_fields=convert(scheduled, PollActivityTaskQueueResponse).SerializeToString(),
    )


def _fill_timeouts(options: Scheduled, run_timeout: int) -> None:
    """Each timeout is capped by the one that encloses it, which is also its default, except for the heartbeat's."""
    total = duration_ns(options.schedule_to_close_timeout)
    if run_timeout and not 0 < total <= run_timeout:
        total = run_timeout
        options.schedule_to_close_timeout.CopyFrom(duration(total))
    if total:
        for part in (options.schedule_to_start_timeout, options.start_to_close_timeout):
            if not 0 < duration_ns(part) <= total:
                part.CopyFrom(duration(total))
    if duration_ns(options.heartbeat_timeout) > duration_ns(options.start_to_close_timeout):
        options.heartbeat_timeout.CopyFrom(options.start_to_close_timeout)
