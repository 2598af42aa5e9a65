"""The transitions of a schedule's record for create, update, patch and delete. No I/O and no clock."""

from google.protobuf.timestamp_pb2 import Timestamp
from temporalio.api.enums.v1 import ScheduleOverlapPolicy
from temporalio.api.errordetails.v1 import WorkflowExecutionAlreadyStartedFailure
from temporalio.api.schedule.v1 import SchedulePatch
from temporalio.api.workflowservice import v1 as api

from perdure_controller.machine.appliers import digest
from perdure_controller.schedules import actions, condition
from perdure_controller.schedules.spec import canonical
from perdure_controller.schedules.timetable import END_OF_TIME
from perdure_protocol.conversions import nanos
from perdure_protocol.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unimplemented,
)
from perdure_protocol.limits import MIB, REQUEST_ID_SECONDS
from perdure_protocol.proto.schedule_pb2 import ReplacedSpec, ScheduledAction, ScheduleProgress, ScheduleRecord
from perdure_protocol.util.units import SECOND
from perdure_protocol.validation import check_name

# These limits keep a schedule within one transaction, with its replaced specs and its list entry.
ACTION_BYTES = MIB
SPEC_AND_MEMO_BYTES = 48 << 10
NOTE_BYTES = 8 << 10

DEFAULT_CATCHUP_SECONDS = 365 * 86_400
MIN_CATCHUP_SECONDS = 10
MAX_BACKFILLS = 1000
MAX_REPLACED_SPECS = 100
MAX_REMEMBERED_REQUESTS = 2000
_MIN_REMEMBERED_REQUESTS = 16


def existing(record: ScheduleRecord | None) -> ScheduleRecord:
    if record is None:
        raise NotFound("schedule not found")
    return record


def conflict_token(record: ScheduleRecord) -> bytes:
    return record.progress.version.to_bytes(8)


def create(current: ScheduleRecord | None, request: api.CreateScheduleRequest, now: int) -> ScheduleRecord:
    check_name("request_id", request.request_id, required=False)
    if current:
        if request.request_id and request.request_id == current.definition.create_request_id:
            return current
        # The SDKs know a duplicate schedule by this detail.
        raise AlreadyExists(
            f"The schedule {request.schedule_id} already exists.", WorkflowExecutionAlreadyStartedFailure()
        )
    # The version starts at the time, so a deleted schedule's conflict tokens do not match a new one of the same id.
    record = ScheduleRecord(progress=ScheduleProgress(version=now, handled_until=now))
    record.progress.info.create_time.FromNanoseconds(now)
    definition = record.definition
    definition.namespace, definition.schedule_id = request.namespace, request.schedule_id
    definition.create_request_id = request.request_id
    _define(record, request)
    _apply_patch(record, request.initial_patch, now)
    return record


def update(current: ScheduleRecord | None, request: api.UpdateScheduleRequest, now: int) -> ScheduleRecord:
    record = existing(current)
    if _is_new(record, request.request_id, now):
        if request.conflict_token not in (b"", conflict_token(record)):
            raise FailedPrecondition("mismatched conflict token: the schedule has changed since it was described.")
        actions.enqueue_due(record, now)
        behind = actions.is_behind(record, now)
        replaced = ReplacedSpec(spec=record.definition.spec, until=now)
        _define(record, request)
        if not behind:
            del record.definition.replaced_specs[:]
            actions.skip_until(record, now)
        elif replaced.spec != record.definition.spec:
            _keep_overdue_times(record, replaced)
        record.progress.info.update_time.FromNanoseconds(now)
        record.progress.version += 1
    return record


def _keep_overdue_times(record: ScheduleRecord, replaced: ReplacedSpec) -> None:
    specs = record.definition.replaced_specs
    while specs and specs[0].until <= record.progress.handled_until:
        del specs[0]
    specs.append(replaced)
    if len(specs) > MAX_REPLACED_SPECS or sum(each.spec.ByteSize() for each in specs) > SPEC_AND_MEMO_BYTES:
        raise FailedPrecondition(
            "The schedule is still catching up on the times of too many earlier specs. "
            "Change its spec once it has caught up, or pause it first to drop those times."
        )


def patch(current: ScheduleRecord | None, request: api.PatchScheduleRequest, now: int) -> ScheduleRecord:
    record = existing(current)
    if _is_new(record, request.request_id, now):
        _apply_patch(record, request.patch, now)
    return record


def delete(current: ScheduleRecord | None) -> None:
    existing(current)


def _define(record: ScheduleRecord, request: api.CreateScheduleRequest | api.UpdateScheduleRequest) -> None:
    definition, schedule = record.definition, request.schedule
    if request.HasField("memo"):
        condition.check(request.memo)
        definition.memo.CopyFrom(request.memo)
    if request.HasField("search_attributes"):
        definition.search_attributes.CopyFrom(request.search_attributes)
    _check_size("action", schedule.action.ByteSize(), ACTION_BYTES)
    _check_size("spec and memo", schedule.spec.ByteSize(), SPEC_AND_MEMO_BYTES)
    definition.spec.CopyFrom(canonical(schedule.spec))
    _check_size("spec and memo", definition.spec.ByteSize() + definition.memo.ByteSize(), SPEC_AND_MEMO_BYTES)
    definition.action.CopyFrom(schedule.action)

    policies = definition.policies
    policies.CopyFrom(schedule.policies)
    policies.overlap_policy = _checked_policy(policies.overlap_policy) or actions.SKIP
    window = policies.catchup_window
    if nanos(window) < 0:
        raise InvalidArgument("A schedule's catch-up window cannot be negative.")
    if window.seconds < MIN_CATCHUP_SECONDS:
        window.FromSeconds(MIN_CATCHUP_SECONDS if window.ByteSize() else DEFAULT_CATCHUP_SECONDS)

    if schedule.state.remaining_actions < 0:
        raise InvalidArgument("A schedule's remaining actions cannot be negative.")
    _check_size("note", len(schedule.state.notes.encode()), NOTE_BYTES)
    record.progress.state.CopyFrom(schedule.state)


def _apply_patch(record: ScheduleRecord, patch: SchedulePatch, now: int) -> None:
    progress = record.progress
    if patch.HasField("time_skipping_config"):
        raise Unimplemented("Perdure's schedules do not skip time.")
    if patch.pause and patch.unpause:
        raise InvalidArgument("One patch cannot both pause and unpause a schedule.")
    if patch.HasField("trigger_immediately"):
        trigger = patch.trigger_immediately
        if len(progress.waiting) >= 2 * actions.MAX_WAITING_ACTIONS:
            raise FailedPrecondition(f"The schedule already has {len(progress.waiting)} actions waiting.")
        time = _clamped_time(trigger.scheduled_time) or now
        overlap = _checked_policy(trigger.overlap_policy)
        actions.enqueue(progress, ScheduledAction(nominal=time, due=time, overlap=overlap, manual=True))
    if len(progress.backfills) + len(patch.backfill_request) > MAX_BACKFILLS:
        raise FailedPrecondition(f"A schedule can have at most {MAX_BACKFILLS} backfills under way.")
    for backfill in patch.backfill_request:
        start, end = _clamped_time(backfill.start_time), _clamped_time(backfill.end_time)
        if not backfill.HasField("start_time") or end < start:
            raise InvalidArgument("A backfill needs a start time, and an end time that is no earlier.")
        progress.backfills.add(after=start - 1, until=end, overlap=_checked_policy(backfill.overlap_policy))
    if note := patch.pause or patch.unpause:
        _check_size("note", len(note.encode()), NOTE_BYTES)
        if progress.state.paused:
            actions.skip_until(record, now)
        progress.state.paused, progress.state.notes = bool(patch.pause), note
        progress.version += 1


def _is_new(record: ScheduleRecord, request_id: str, now: int) -> bool:
    """Remembers the request for as long as a client may retry it, so that it applies once."""
    check_name("request_id", request_id, required=False)
    if not request_id:
        return True
    recent, key, second = record.progress.recent_requests, digest(request_id), now // SECOND
    if any(each.digest == key for each in recent) or request_id in record.progress.recent_request_ids:
        return False
    expired = [each for each in recent[:-_MIN_REMEMBERED_REQUESTS] if each.second < second - REQUEST_ID_SECONDS]
    del recent[: len(expired)]
    if len(recent) >= MAX_REMEMBERED_REQUESTS:
        raise ResourceExhausted(
            f"A schedule takes at most {MAX_REMEMBERED_REQUESTS} changes in {REQUEST_ID_SECONDS} seconds."
        )
    recent.add(digest=key, second=second)
    return True


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise InvalidArgument(f"The schedule's {what} would take {size} bytes; the limit is {limit}.")


def _checked_policy(policy: ScheduleOverlapPolicy.ValueType) -> ScheduleOverlapPolicy.ValueType:
    if policy not in ScheduleOverlapPolicy.values():
        raise InvalidArgument(f"The overlap policy {policy} is unknown.")
    return policy


def _clamped_time(time: Timestamp) -> int:
    return min(max(nanos(time), 0), END_OF_TIME)
