"""Creates a schedule that goes on where one on a Temporal server has stopped. No I/O and no clock."""

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import CreateScheduleRequest

from perdure_controller.schedules import actions, commands
from perdure_protocol.conversions import convert
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.limits import MIB
from perdure_protocol.proto.imports_pb2 import ImportScheduleRequest
from perdure_protocol.proto.schedule_pb2 import ScheduleRecord
from perdure_protocol.validation import check_name, trim_causes

_INFO_BYTES = 32 << 10


def create(current: ScheduleRecord | None, request: ImportScheduleRequest, now: int) -> ScheduleRecord | None:
    record = commands.create(current, convert(request, CreateScheduleRequest), now)
    if current is None:
        _check(request)
        _carry_over(record, request)
    return current if request.dry_run else record


def _check(request: ImportScheduleRequest) -> None:
    info = request.info
    if len(info.running_workflows) > actions.RECENT_ACTIONS or info.ByteSize() > _INFO_BYTES:
        raise InvalidArgument("The schedule has too many running workflows or recent actions.")
    for execution in info.running_workflows:
        _check_execution(execution)
    if request.last_result.ByteSize() > MIB:
        raise InvalidArgument(f"The result of the schedule's last run is over the limit of {MIB} bytes.")
    if min(request.handled_until, info.action_count, info.missed_catchup_window, info.overlap_skipped) < 0:
        raise InvalidArgument("A schedule's times and counts cannot be negative.")
    if max(request.handled_until, info.action_count, info.missed_catchup_window, info.overlap_skipped) >= 1 << 62:
        raise InvalidArgument("One of the schedule's times or counts is too large.")


def _check_execution(execution: WorkflowExecution) -> None:
    check_name("A running workflow's id", execution.workflow_id)
    check_name("A running workflow's run id", execution.run_id)


def _carry_over(record: ScheduleRecord, request: ImportScheduleRequest) -> None:
    progress, source = record.progress, request.info
    progress.handled_until = request.handled_until or progress.handled_until
    info = progress.info
    info.action_count, info.overlap_skipped = source.action_count, source.overlap_skipped
    info.missed_catchup_window = source.missed_catchup_window
    info.recent_actions.extend(source.recent_actions[-actions.RECENT_ACTIONS :])
    for execution in source.running_workflows:
        progress.last_action_number += 1
        progress.open.add(
            number=progress.last_action_number,
            overlap=record.definition.policies.overlap_policy,
            workflow_id=execution.workflow_id,
            first_run_id=execution.run_id,
        )
    if request.last_result.payloads:
        record.outcome.result.CopyFrom(request.last_result)
    if request.HasField("last_failure"):
        trim_causes(request.last_failure)
        actions.keep_failure(record, request.last_failure)
