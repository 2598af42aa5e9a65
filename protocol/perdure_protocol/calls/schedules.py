"""The calls on schedules, and the start that a schedule's action stands for."""

from datetime import UTC, datetime

from temporalio.api.workflow.v1 import NewWorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api

from perdure_protocol.conversions import convert
from perdure_protocol.endpoint import define
from perdure_protocol.search_attributes import DATETIME, KEYWORD, SCHEDULED_BY, SCHEDULED_START, payload_of
from perdure_protocol.util.clock import SECOND

IDENTITY = "perdure-scheduler"

# Frontend passes these to the History host that owns the shard of the schedule's id.
CREATE_SCHEDULE = define(api.CreateScheduleRequest, api.CreateScheduleResponse)
DESCRIBE_SCHEDULE = define(api.DescribeScheduleRequest, api.DescribeScheduleResponse)
UPDATE_SCHEDULE = define(api.UpdateScheduleRequest, api.UpdateScheduleResponse)
PATCH_SCHEDULE = define(api.PatchScheduleRequest, api.PatchScheduleResponse)
DELETE_SCHEDULE = define(api.DeleteScheduleRequest, api.DeleteScheduleResponse)
LIST_MATCHING_TIMES = define(api.ListScheduleMatchingTimesRequest, api.ListScheduleMatchingTimesResponse)

# Frontend answers these itself.
LIST_SCHEDULES = define(api.ListSchedulesRequest, api.ListSchedulesResponse)
COUNT_SCHEDULES = define(api.CountSchedulesRequest, api.CountSchedulesResponse)


def time_text(nanoseconds: int) -> str:
    """To the second, as it ends the id of a scheduled workflow."""
    return f"{datetime.fromtimestamp(nanoseconds // SECOND, UTC):%Y-%m-%dT%H:%M:%SZ}"


def start_request(
    namespace: str, schedule_id: str, workflow: NewWorkflowExecutionInfo, nominal: int
) -> api.StartWorkflowExecutionRequest:
    request = convert(workflow, api.StartWorkflowExecutionRequest, namespace=namespace, identity=IDENTITY)
    attributes = request.search_attributes.indexed_fields
    attributes[SCHEDULED_BY].CopyFrom(payload_of(schedule_id, KEYWORD))
    attributes[SCHEDULED_START].CopyFrom(payload_of(time_text(nominal), DATETIME))
    return request
