"""Maps a WorkflowExecution to its run."""

from perdure_operator.kube.api import RUN_ID_ANNOTATION, Resource
from perdure_protocol.proto.worker_pb2 import RunStatus


def workflow_id_of(resource: Resource) -> str:
    return str(resource.spec.get("workflowId") or resource.key.name)


def scheduled_run_id_of(resource: Resource) -> str:
    return str(resource.metadata.get("annotations", {}).get(RUN_ID_ANNOTATION, ""))


def owns(resource: Resource, run: RunStatus) -> bool:
    """Whether the resource may suspend, cancel or terminate the run. One that attached by UseExisting may not."""
    return run.start_request_id == resource.uid or bool(scheduled_run_id_of(resource))
