"""Converts a WorkflowSchedule to an engine schedule, and the engine schedule's runs to WorkflowExecutions."""

from temporalio.api.enums.v1 import ScheduleOverlapPolicy
from temporalio.api.schedule.v1 import Schedule, ScheduleActionResult
from temporalio.api.workflow.v1 import NewWorkflowExecutionInfo

from perdure_model.resources.common import API_VERSION, GROUP
from perdure_model.resources.kinds import EXECUTION
from perdure_model.resources.schedule import ScheduleSpec
from perdure_operator.kube.api import FINALIZER, RUN_ID_ANNOTATION, Json, Resource
from perdure_operator.kube.cache import ResourceCache
from perdure_operator.reconcilers.start_request import enum_value, start_request
from perdure_protocol.conversions import convert
from perdure_protocol.util.cron_fields import cron_strings

SCHEDULE_LABEL = f"{GROUP}/schedule"


async def engine_schedule(cache: ResourceCache, resource: Resource, spec: ScheduleSpec) -> Schedule:
    """Raises StopReconcile if the template cannot be started."""
    start = await start_request(cache, resource.key, spec.template.spec, _labels(resource))
    schedule = Schedule()
    schedule.action.start_workflow.CopyFrom(convert(start, NewWorkflowExecutionInfo, workflow_id=resource.key.name))
    schedule.policies.overlap_policy = enum_value(ScheduleOverlapPolicy, spec.overlap_policy)
    schedule.state.paused = spec.suspend
    schedule.spec.timezone_name = spec.time_zone
    for cron in [spec.cron] if spec.cron else spec.crons or []:
        schedule.spec.cron_string.extend(cron_strings(cron))
    if spec.every:
        schedule.spec.interval.add().interval.FromTimedelta(spec.every.timedelta)
    if spec.jitter:
        schedule.spec.jitter.FromTimedelta(spec.jitter.timedelta)
    if spec.catchup_window:
        schedule.policies.catchup_window.FromTimedelta(spec.catchup_window.timedelta)
    return schedule


def execution_name(schedule: Resource, action: ScheduleActionResult) -> str:
    return f"{schedule.key.name[:240].rstrip('.')}-{action.schedule_time.seconds}"


def execution_for(schedule: Resource, action: ScheduleActionResult) -> Json:
    template, run = schedule.spec["template"], action.start_workflow_result
    metadata = {
        "namespace": schedule.key.namespace,
        "name": execution_name(schedule, action),
        "labels": _labels(schedule),
        "annotations": template.get("metadata", {}).get("annotations", {}) | {RUN_ID_ANNOTATION: run.run_id},
        "ownerReferences": [schedule.reference() | {"controller": True}],
        "finalizers": [FINALIZER],
    }
    spec = template["spec"] | {"workflowId": run.workflow_id}
    return {"apiVersion": API_VERSION, "kind": EXECUTION.name, "metadata": metadata, "spec": spec}


def _labels(schedule: Resource) -> dict[str, str]:
    labels: dict[str, str] = schedule.spec["template"].get("metadata", {}).get("labels", {})
    return labels | {SCHEDULE_LABEL: schedule.key.name[:63].rstrip(".-")}
