"""Reconciles WorkflowExecutions: starts each one's run once, and shows how it stands."""

import asyncio
from dataclasses import dataclass, replace
from typing import NoReturn

from temporalio.api.enums.v1 import WorkflowIdConflictPolicy, WorkflowIdReusePolicy

from perdure_model.presentation.status import StatusSummary, failed_status, stalls_at, summarize_status
from perdure_model.resources.execution import ExecutionSpec
from perdure_model.resources.kinds import DEFINITION, EXECUTION
from perdure_model.resources.validation import InvalidResource, check_in_thread
from perdure_operator.kube.api import Json, Resource, ResourceConflict, ResourceKey
from perdure_operator.kube.work_queue import WorkQueue
from perdure_operator.reconcilers import run_status
from perdure_operator.reconcilers.context import ReconcilerContext
from perdure_operator.reconcilers.control import apply_control
from perdure_operator.reconcilers.finished import FinishedReconciler
from perdure_operator.reconcilers.run_ownership import owns, scheduled_run_id_of, workflow_id_of
from perdure_operator.reconcilers.run_watcher import RunWatcher, get_run_status, has_ended, run_id_of
from perdure_operator.reconcilers.spec_hash import current_hash, note_edit, spec_hash
from perdure_operator.reconcilers.start_request import rerun, start_request
from perdure_operator.reconcilers.status import StopReconcile, pending, truncate
from perdure_protocol import calls
from perdure_protocol.calls.schedules import time_text
from perdure_protocol.errors import AlreadyExists, CallError, InvalidArgument
from perdure_protocol.proto.worker_pb2 import RunStatus
from perdure_protocol.util.background import retry_forever
from perdure_protocol.util.clock import SECOND

_REUSE = {
    "AllowDuplicate": WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE,
    "AllowDuplicateFailedOnly": WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE_FAILED_ONLY,
    "RejectDuplicate": WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE,
}
_CONFLICT = {
    "Fail": WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_FAIL,
    "UseExisting": WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING,
    "TerminateExisting": WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING,
}
# While a deletion waits: how often to see whether the whole namespace is going.
_DELETION_CHECK_SECONDS = 5


@dataclass(frozen=True)
class _Following:
    uid: str
    follower: RunWatcher
    task: asyncio.Task[None]


class ExecutionReconciler:
    def __init__(self, context: ReconcilerContext) -> None:
        self._context = context
        self._engine, self._cache = context.engine, context.cache
        self._finished_reconciler = FinishedReconciler(context.engine, context.cache, context.clock)
        self._following: dict[ResourceKey, _Following] = {}
        self.queue = WorkQueue(EXECUTION.name, self._reconcile, context.background)
        self._cache.add_event_handler(EXECUTION, lambda resource: self.queue.add(resource.key))
        self._cache.add_event_handler(DEFINITION, self._definition_changed)

    async def recover(self) -> None:
        """Finds the runs that the last operator started and did not record, before a new claim can supersede one."""
        unrecorded = [
            each
            for each in self._cache.list(EXECUTION)
            if each.has_finalizer and not (each.finished or _known_run_id(each))
        ]
        # One that cannot be looked up now is looked up again when it is reconciled.
        runs = await asyncio.gather(*map(self._own_run, unrecorded), return_exceptions=True)
        for resource, run in zip(unrecorded, runs, strict=True):
            if isinstance(run, RunStatus):
                self._follow(resource, run_id_of(run))

    def _definition_changed(self, definition: Resource) -> None:
        for resource in self._cache.list(EXECUTION, definition.key.namespace):
            if resource.status.get("phase", "Pending") == "Pending":
                self.queue.add(resource.key)

    async def _reconcile(self, key: ResourceKey) -> float | None:
        resource = self._cache.get(EXECUTION, key)
        following = self._following.get(key)
        if following and (resource is None or resource.uid != following.uid or resource.finished):
            self._following.pop(key).task.cancel()
            following = None
        if resource is None:
            return None
        resource = await note_edit(self._cache, resource)
        if resource.finished:
            return await self._finished_reconciler.reconcile_finished(resource)
        try:
            if following:
                return await self._show(resource, following.follower)
            if run_id := _known_run_id(resource):
                self._follow(resource, run_id)
            else:
                await self._start(resource)
        except StopReconcile as halt:
            await self._report(self._same(resource), halt.verdict, {})
        return None

    def _same(self, resource: Resource) -> Resource:
        """Its latest version, as long as that differs in nothing that a verdict rests on."""
        latest = self._cache.get(EXECUTION, resource.key)
        if latest and (latest.uid, latest.generation, latest.status) == (
            resource.uid,
            resource.generation,
            resource.status,
        ):
            return latest
        raise ResourceConflict

    async def _start(self, resource: Resource) -> None:
        if resource.has_finalizer:
            # The finalizer is written just before the start, so this may be an old copy of one that has run.
            fresh = await self._cache.fetch(EXECUTION, resource.key)
            if fresh is None or fresh.version != resource.version:
                return
            if run := await self._own_run(resource):
                self._follow(resource, run_id_of(run))
                return
        if resource.deleting:
            await self._cache.remove_finalizer(resource)
            return
        try:
            spec = await check_in_thread(ExecutionSpec, resource.spec)
        except InvalidResource as invalid:
            raise StopReconcile(failed_status("InvalidSpec", str(invalid))) from None
        if await self._finished_reconciler.restore(resource, current_hash(resource)):
            return
        if spec.cancel:
            raise StopReconcile(failed_status("Canceled", "The execution was canceled before it started."))
        if spec.suspend:
            raise StopReconcile(pending("Suspended", "The run starts when spec.suspend is unset."))

        request = await start_request(self._cache, resource.key, spec, resource.metadata.get("labels", {}))
        request.workflow_id = workflow_id_of(resource)
        request.request_id = resource.uid
        request.workflow_id_reuse_policy = _REUSE[spec.id_reuse_policy]
        request.workflow_id_conflict_policy = _CONFLICT[spec.id_conflict_policy]
        await self._context.namespaces.ensure(request.namespace)
        # This write fails on any but the latest version, so a stale copy starts nothing.
        resource = await self._cache.add_finalizer(resource)
        try:
            if spec.rerun:
                run_id = await rerun(self._engine, request, spec.rerun)
            else:
                run_id = (await self._engine.call(calls.START, request)).run_id
        except AlreadyExists:
            await self._lose_claim(resource, spec)
        except InvalidArgument as error:
            raise StopReconcile(failed_status("InvalidSpec", error.message)) from None
        except CallError as error:
            await self._report(resource, pending("WaitingForEngine", f"The start is being retried: {error}"), {})
            raise
        self._follow(resource, run_id)

    async def _own_run(self, resource: Resource) -> RunStatus | None:
        run = await retry_forever(
            lambda: get_run_status(self._engine, resource.key.namespace, workflow_id_of(resource))
        )
        return run if run and run.start_request_id == resource.uid else None

    async def _lose_claim(self, resource: Resource, spec: ExecutionSpec) -> NoReturn:
        namespace, workflow_id = resource.key.namespace, workflow_id_of(resource)
        winner = await get_run_status(self._engine, namespace, workflow_id)
        if spec.id_reuse_policy != "AllowDuplicate" and (winner is None or has_ended(winner)):
            message = f"The workflow id {workflow_id} has run before, and idReusePolicy is {spec.id_reuse_policy}."
            raise StopReconcile(failed_status("WorkflowIdUsed", message))
        rivals = [
            each for each in self._cache.list(EXECUTION, namespace) if winner and each.uid == winner.start_request_id
        ]
        holder = f"the WorkflowExecution {rivals[0].key.name}" if rivals else "another run"
        raise StopReconcile(
            failed_status(
                "WorkflowIdInUse", f"The workflow id {workflow_id} is in use by {holder}. Nothing was started."
            )
        )

    def _follow(self, resource: Resource, run_id: str) -> None:
        key = resource.key
        follower = RunWatcher(self._engine, key.namespace, workflow_id_of(resource), run_id)
        task = self._context.background.spawn(follower.run(lambda: self.queue.add(key)))
        self._following[key] = _Following(resource.uid, follower, task)

    async def _show(self, resource: Resource, follower: RunWatcher) -> float | None:
        if follower.lost:
            raise StopReconcile(
                failed_status("RunNotFound", "The engine no longer has this run: it was purged, or its data was lost.")
            )
        if (run := follower.latest) is None:
            return None
        now = self._context.clock.now()
        verdict = summarize_status(run, now)
        fields = run_status.status_fields(run)
        if verdict.reason == "WaitingForTimer" and "workflowType" not in resource.spec and "steps" not in fields:
            # The timer is the interpreter's own, for its first report.
            verdict = replace(verdict, reason="Working", message="The steps have begun.")
        waits = [(stall - now) / SECOND] if (stall := stalls_at(run)) and stall > now else []
        if not has_ended(run):
            if not resource.deleting:
                # `kubectl replace` drops the finalizer.
                resource = await self._cache.add_finalizer(resource)
            elif not resource.has_finalizer:
                return None
            if resource.deleting and (resource.spec.get("deletionPolicy") == "Orphan" or not owns(resource, run)):
                await self._finished_reconciler.finalize(resource)
                return None
            if owns(resource, run):
                await apply_control(self._engine, self._cache.api, resource, run)
            if resource.deleting:
                advice = "Deletion waits for the run to clean up. To end it now, set spec.deletionPolicy to Terminate."
                verdict = replace(verdict, reason="Deleting", message=f"{advice} {verdict.message}")
                waits.append(_DELETION_CHECK_SECONDS)
        started = resource.status.get("startTime") or time_text(follower.started_at)
        if warning := "" if has_ended(run) else truncate(run.warning, 300):
            fields["warning"] = warning
        await self._report(resource, verdict, fields | {"startTime": started})
        if warning and "warning" not in resource.status:
            await self._cache.api.warn(resource, "NearLimit", warning)
        return min(waits, default=None)

    async def _report(self, resource: Resource, verdict: StatusSummary, fields: Json) -> None:
        spec = resource.spec
        named = spec.get("workflowType") or spec.get("definitionRef", {}).get("name") or resource.key.name
        lasting = ("specNote", "definition", "runId", "startTime")
        fields = (
            {"workflowType": truncate(named, 300), "workflowId": truncate(workflow_id_of(resource), 1100)}
            | {name: resource.status[name] for name in lasting if name in resource.status}
            | {"specHash": spec_hash(resource)}
            | fields
        )
        conditions = {"Running": verdict.phase == "Running"}
        if verdict.phase in EXECUTION.final_phases:
            conditions[verdict.phase] = True
        await self._context.reporter.report(resource, verdict, fields, conditions)


def _known_run_id(resource: Resource) -> str:
    return resource.status.get("runId") or scheduled_run_id_of(resource)
