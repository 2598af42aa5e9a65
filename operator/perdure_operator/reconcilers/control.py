"""Applies an execution's `spec.suspend`, `spec.cancel` and deletion to its open run."""

from contextlib import suppress
from typing import Any

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingWorkflowTaskState

from perdure_model.presentation.listing import status_of
from perdure_operator.kube.api import IDENTITY, Resource, ResourceApi
from perdure_operator.reconcilers.run_watcher import first_run_id_of, get_run_status, run_id_of
from perdure_protocol import calls
from perdure_protocol.endpoint import Call, Endpoint
from perdure_protocol.errors import NotFound
from perdure_protocol.proto.worker_pb2 import RunStatus


async def apply_control(engine: Endpoint, kubernetes: ResourceApi, resource: Resource, observed: RunStatus) -> None:
    """Idempotent: makes only the calls that the run's current state needs."""
    spec = resource.spec
    stopping = resource.deleting or spec.get("cancel", False)
    # Only an edit resumes a run, so that a run which a client has paused stays paused.
    edited = resource.generation not in (1, resource.status.get("observedGeneration"))
    if not (stopping or spec.get("suspend") or edited):
        return
    control = _RunControl(engine, resource, observed)
    # NotFound: the run has ended meanwhile, which its RunWatcher will report.
    with suppress(NotFound):
        run = await control.current_run()
        if resource.deleting and spec.get("deletionPolicy") == "Terminate":
            await control.terminate("its WorkflowExecution was deleted")
        elif resource.deleting and await kubernetes.is_namespace_terminating(resource.key.namespace):
            await control.terminate("its namespace was deleted")
        elif stopping:
            if not run.description.workflow_extended_info.cancel_requested:
                await control.cancel(run)
            await control.set_paused(run, False)
            # Checked after the cancel request, so that a worker that takes the task now starts nothing.
            if resource.deleting and _is_unstarted(await control.current_run()):
                await control.terminate("its WorkflowExecution was deleted before any worker took it")
        else:
            await control.set_paused(run, spec.get("suspend", False))


def _is_unstarted(run: RunStatus) -> bool:
    """Whether no worker has ever taken a task of the run, which therefore has nothing to compensate."""
    task = run.description.pending_workflow_task
    # The three events are started, task scheduled and cancel requested. A completed first task adds three more.
    few_events = run.description.workflow_execution_info.history_length < 6
    waiting = task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED
    return few_events and waiting and run_id_of(run) == first_run_id_of(run)


class _RunControl:
    """Acts on the latest run of one chain, and never on a later workflow with the same id."""

    def __init__(self, engine: Endpoint, resource: Resource, run: RunStatus) -> None:
        self._engine = engine
        self._namespace = resource.key.namespace
        self._request_id = f"{resource.uid}:{resource.generation}"
        self._workflow_id = run.description.workflow_execution_info.execution.workflow_id
        self._first_run_id = first_run_id_of(run)

    async def current_run(self) -> RunStatus:
        run = await get_run_status(self._engine, self._namespace, self._workflow_id)
        if run is None or run.HasField("close_event") or first_run_id_of(run) != self._first_run_id:
            raise NotFound("The workflow has ended.")
        return run

    async def cancel(self, run: RunStatus) -> None:
        request_id = f"{self._request_id}:cancel:{run_id_of(run)}"
        await self._stop(calls.CANCEL, reason="its WorkflowExecution was canceled or deleted", request_id=request_id)

    async def terminate(self, reason: str) -> None:
        await self._stop(calls.TERMINATE, reason=reason)

    async def set_paused(self, run: RunStatus, paused: bool) -> None:
        if (status_of(run.description.workflow_execution_info) == "Suspended") != paused:
            await self._send(
                calls.PAUSE if paused else calls.UNPAUSE,
                workflow_id=self._workflow_id,
                run_id=run_id_of(run),
                request_id=f"{self._request_id}:{run.version}",
                reason="spec.suspend of its WorkflowExecution",
            )

    async def _stop(self, call: Call[Any, Any], **fields: str) -> None:
        workflow = WorkflowExecution(workflow_id=self._workflow_id)
        await self._send(call, workflow_execution=workflow, first_execution_run_id=self._first_run_id, **fields)

    async def _send(self, call: Call[Any, Any], **fields: object) -> None:
        await self._engine.call(call, call.request(namespace=self._namespace, identity=IDENTITY, **fields))
