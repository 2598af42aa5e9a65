"""Checks new events against a run's history limits, counting buffered and uncommitted bytes too."""

import math

from perdure_controller.machine.state import ActivityState, Run
from perdure_protocol.errors import FailedPrecondition, ResourceExhausted

# Signals and updates may fill this share of a history. The rest is for the run to act on them, or to continue as new.
_MESSAGE_SHARE = 0.9
# Smaller results and heartbeats are always accepted, since the limit on pending work bounds what they add up to.
_SMALL_BYTES = 1024


def used_bytes(run: Run) -> int:
    yet_to_count = run.open_record_bytes + run.buffered_bytes + run.unsealed_bytes
    return run.history_bytes + yet_to_count + sum(run.heartbeat_bytes.values())


def check_commands(run: Run, size: int) -> None:
    limits = run.limits
    if _used_events(run) > limits.history_events or used_bytes(run) + size > limits.history_bytes:
        raise FailedPrecondition(_limit_message(run))


def check_message(run: Run, size: int) -> None:
    """For a signal, an update or another request that a caller makes of the run."""
    max_events = math.ceil(run.limits.history_events * _MESSAGE_SHARE)
    max_bytes = run.limits.history_bytes * _MESSAGE_SHARE
    events, needed = _used_events(run), used_bytes(run) + run.progress.backlog_bytes + size
    if events > max_events or needed > max_bytes:
        raise FailedPrecondition(_limit_message(run))
    if run.admitted and needed + sum(update.size for update in run.admitted.values()) > max_bytes:
        raise ResourceExhausted("The run has too many bytes of updates waiting for a worker. Try again.")


def check_result(run: Run, size: int) -> None:
    """For an activity's or a child's result. Its sender keeps it and tries again, so a raised limit loses nothing."""
    if size > _SMALL_BYTES and used_bytes(run) > run.limits.history_bytes:
        raise ResourceExhausted(_limit_message(run))


def count_event(run: Run, size: int) -> None:
    """Counts an event from outside the workflow until `history_bytes` includes it."""
    if run.task is not None and run.task.started_event_id:
        run.buffered_bytes += size
    else:
        run.open_record_bytes += size


def check_heartbeat(run: Run, activity: ActivityState, size: int) -> None:
    check_result(run, size - run.heartbeat_bytes.get(activity.id, 0))


def count_heartbeat(run: Run, activity: ActivityState) -> None:
    size = len(activity.progress.heartbeat_details or b"")
    if size > _SMALL_BYTES:
        run.heartbeat_bytes[activity.id] = size
    else:
        run.heartbeat_bytes.pop(activity.id, None)


def _used_events(run: Run) -> int:
    return run.next_event_id + len(run.buffered)


def _limit_message(run: Run) -> str:
    return (
        f"The run's history has reached the limit of {run.limits.history_events} events or "
        f"{run.limits.history_bytes} bytes. Have it continue as new, or raise the namespace's limit."
    )
