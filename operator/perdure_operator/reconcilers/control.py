"""Carries `suspend`, `cancel` and deletion to an open run."""

from contextlib import suppress

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingWorkflowTaskState, WorkflowExecutionStatus
from temporalio.api.workflowservice import v1 as api

from perdure_operator.kube.api import IDENTITY, Resource, ResourceApi
from perdure_operator.reconcilers.run_watcher import first_run_id_of, get_run_status, run_id_of
from perdure_protocol import calls
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.errors import NotFound
from perdure_protocol.proto.worker_pb2 import RunStatus


async def apply_control(engine: Endpoint, kubernetes: ResourceApi, resource: Resource, shown: RunStatus) -> None:
    """Does nothing that is already done."""
    spec = resource.spec
    stopping = resource.deleting or spec.get("cancel", False)
    # Only an edit resumes a run, so that one which a client has paused stays paused.
    edited = resource.generation not in (1, resource.status.get("observedGeneration"))
    if not (stopping or spec.get("suspend") or edited):
        return
    controls = _Controls(engine, resource, shown)
    # NotFound: the run has ended meanwhile, as its follower is about to say.
    with suppress(NotFound):
        run = await controls.now()
        if resource.deleting and spec.get("deletionPolicy") == "Terminate":
            await controls.terminate("its WorkflowExecution was deleted")
        elif resource.deleting and await kubernetes.is_namespace_terminating(resource.key.namespace):
            await controls.terminate("its namespace was deleted")
        elif stopping:
            if not run.description.workflow_extended_info.cancel_requested:
                await controls.cancel(run)
            if _is_paused(run):
                await controls.unpause(run)
            # Looked at after the cancellation, so that a worker which comes now starts nothing.
            if resource.deleting and _is_untouched(await controls.now()):
                await controls.terminate("its WorkflowExecution was deleted before any worker took it")
        elif spec.get("suspend"):
            if not _is_paused(run):
                await controls.pause(run)
        elif _is_paused(run):
            await controls.unpause(run)


def _is_paused(run: RunStatus) -> bool:
    return run.description.workflow_execution_info.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_PAUSED


def _is_untouched(run: RunStatus) -> bool:
    """Whether no worker has ever taken it, so that it has nothing to compensate."""
    task = run.description.pending_workflow_task
    # Started, task scheduled and cancel requested. A first task that was completed adds three more.
    few_events = run.description.workflow_execution_info.history_length < 6
    waiting = task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED
    return few_events and waiting and run_id_of(run) == first_run_id_of(run)


class _Controls:
    """Acts on the latest run of one chain, and never on a later workflow with the same id."""

    def __init__(self, engine: Endpoint, resource: Resource, run: RunStatus) -> None:
        self._engine = engine
        self._namespace = resource.key.namespace
        self._request_id = f"{resource.uid}:{resource.generation}"
        self._workflow_id = run.description.workflow_execution_info.execution.workflow_id
        self._first_run_id = first_run_id_of(run)

    async def now(self) -> RunStatus:
        run = await get_run_status(self._engine, self._namespace, self._workflow_id)
        if run is None or run.HasField("close_event") or first_run_id_of(run) != self._first_run_id:
            raise NotFound("The workflow has ended.")
        return run

    async def cancel(self, run: RunStatus) -> None:
        request = api.RequestCancelWorkflowExecutionRequest(
            namespace=self._namespace,
            workflow_execution=WorkflowExecution(workflow_id=self._workflow_id),
            first_execution_run_id=self._first_run_id,
            request_id=f"{self._request_id}:cancel:{run_id_of(run)}",
            identity=IDENTITY,
            reason="its WorkflowExecution was canceled or deleted",
        )
        await self._engine.call(calls.CANCEL, request)

    async def terminate(self, reason: str) -> None:
        request = api.TerminateWorkflowExecutionRequest(
            namespace=self._namespace,
            workflow_execution=WorkflowExecution(workflow_id=self._workflow_id),
            first_execution_run_id=self._first_run_id,
            identity=IDENTITY,
            reason=reason,
        )
        await self._engine.call(calls.TERMINATE, request)

    async def pause(self, run: RunStatus) -> None:
        await self._engine.call(calls.PAUSE, api.PauseWorkflowExecutionRequest(**self._about(run)))

    async def unpause(self, run: RunStatus) -> None:
        await self._engine.call(calls.UNPAUSE, api.UnpauseWorkflowExecutionRequest(**self._about(run)))

    def _about(self, run: RunStatus) -> dict[str, str]:
        return {
            "namespace": self._namespace,
            "workflow_id": self._workflow_id,
            "run_id": run_id_of(run),
            "request_id": f"{self._request_id}:{run.version}",
            "identity": IDENTITY,
            "reason": "spec.suspend of its WorkflowExecution",
        }
