"""Reconciles WorkflowSignals: delivers each once. Signals to one target go in the order of their creation."""

from typing import NamedTuple

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import SignalWorkflowExecutionRequest

from perdure_model.presentation.outcome import read_status
from perdure_model.presentation.status import StatusSummary, failed_status
from perdure_model.resources.kinds import EXECUTION, SIGNAL
from perdure_model.resources.signal import SignalSpec
from perdure_model.resources.validation import InvalidResource, parse
from perdure_operator.kube.api import IDENTITY, Resource, ResourceKey, nanoseconds_at
from perdure_operator.kube.work_queue import WorkQueue
from perdure_operator.reconcilers.context import ReconcilerContext
from perdure_operator.reconcilers.run_ownership import workflow_id_of
from perdure_operator.reconcilers.run_watcher import first_run_id_of, has_ended, run_id_of
from perdure_operator.reconcilers.signal_queues import SignalQueues, created_at, names_by_id, target_of
from perdure_operator.reconcilers.start_request import json_payloads
from perdure_operator.reconcilers.status import StopReconcile, pending
from perdure_operator.signal_chain import signal_chain
from perdure_protocol.conversions import time_text
from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.proto.worker_pb2 import RunStatus
from perdure_protocol.request_ids import keyed_id
from perdure_protocol.util.units import SECOND

# Only polling finds the start of a workflow that has no resource.
_MIN_POLL_SECONDS = 1
_MAX_POLL_SECONDS = 10


class _TargetLookup(NamedTuple):
    """The result of looking a target up, by workflow id or by WorkflowExecution."""

    run: RunStatus | None = None
    # When the run started. With no run yet, the time of the lookup, since it cannot start any earlier.
    started_at: int = 0
    # Set if no signal can ever reach the target.
    failure: StatusSummary | None = None

    @property
    def is_open(self) -> bool:
        return self.run is not None and self.failure is None


class SignalReconciler:
    """The work queue's keys are the signals' targets, not the signals."""

    def __init__(self, context: ReconcilerContext) -> None:
        self._context = context
        self._engine, self._cache = context.engine, context.cache
        self._signal_queues = SignalQueues(self._cache)
        # Logs put the target after this name: "WorkflowSignal to <target>".
        self.queue = WorkQueue(f"{SIGNAL.name} to", self._reconcile, context.background)
        self._cache.add_event_handler(SIGNAL, self._signal_changed)
        self._cache.add_event_handler(EXECUTION, self._execution_changed)

    def _signal_changed(self, resource: Resource) -> None:
        if resource.finished:
            self._cache.evict(resource)
        else:
            self._signal_queues.add(resource)
            self.queue.add(target_of(resource))

    def _execution_changed(self, resource: Resource) -> None:
        for target in (resource.key, ResourceKey(resource.key.namespace, workflow_id_of(resource))):
            if target in self._signal_queues.by_target:
                self.queue.add(target)

    async def _reconcile(self, target: ResourceKey) -> float | None:
        signals = self._signal_queues.by_target.get(target)
        if signals is None:
            return None
        # The lookups below are stale for a signal that arrives after them. Its arrival requeues the target.
        arrivals = self._signal_queues.arrivals
        # One lookup for each way that these signals name the target: by workflow id, or by WorkflowExecution.
        lookups = {by_id: await self._look_up(target, by_id=by_id) for by_id in sorted(signals.naming_modes)}
        signals.set_target_state([(by_id, each.is_open, each.failure) for by_id, each in lookups.items()])

        # Deliver from the head of the queue, until a signal has to wait.
        while first := signals.first():
            entry, head = first
            if entry.arrival >= arrivals:
                return None
            lookup = lookups[names_by_id(head)]
            if lookup.is_open and not self._signal_queues.knows_all_before(entry):
                await self._signal_queues.list_all_before(entry)
            elif not (await self._try_deliver(head, lookup, behind=None)).finished:
                break
        else:
            del self._signal_queues.by_target[target]
            return None

        # The head is waiting. Update the status of the others, and expire those that are overdue.
        for entry, resource in signals.due(self._context.clock.now()):
            if entry.arrival >= arrivals:
                return None
            lookup = lookups[names_by_id(resource)]
            written = await self._try_deliver(resource, lookup, behind=head)
            if not written.finished and not lookup.is_open:
                signals.add_expiry(entry, _expiry(resource, parse(SignalSpec, resource.spec)))
        age = (self._context.clock.now() - signals.newest_created_at) / SECOND
        return min(max(age / 10, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)

    async def _try_deliver(self, resource: Resource, lookup: _TargetLookup, behind: Resource | None) -> Resource:
        """Returns the resource with its new status. With `behind`, it only resumes a delivery that has begun."""
        try:
            spec = parse(SignalSpec, resource.spec)
            run_id = resource.status.get("runId")
            if not run_id:
                run = self._open_run(resource, spec, lookup)
                if behind:
                    message = f"The signal {behind.key.name} goes first, as does any older one."
                    raise StopReconcile(pending("Queued", message))
                # Recorded first, so that after a crash the signal cannot go to a later workflow with the same id.
                workflow_id = run.description.workflow_execution_info.execution.workflow_id
                delivering = pending("Delivering", "The signal is being delivered.")
                resource = await self._report(resource, delivering, workflowId=workflow_id, runId=first_run_id_of(run))
                # status.runId names the chain by its first run. The signal itself goes to the current run.
                run_id = run_id_of(run)
            await self._deliver(resource, spec, run_id)
        except (InvalidResource, InvalidArgument) as invalid:
            return await self._report(resource, failed_status("InvalidSpec", str(invalid)))
        except StopReconcile as stop:
            return await self._report(resource, stop.summary)
        message = f"The workflow {resource.status['workflowId']} has the signal."
        delivered = StatusSummary("Delivered", "Delivered", message, ready=True)
        return await self._report(resource, delivered, deliveryTime=time_text(self._context.clock.now()))

    def _open_run(self, resource: Resource, spec: SignalSpec, lookup: _TargetLookup) -> RunStatus:
        """Returns the target's open run. Raises StopReconcile if it has none."""
        name, expiry = target_of(resource).name, _expiry(resource, spec)
        if lookup.started_at > expiry:
            message = f"The workflow {name} did not start within {spec.wait_for_target}."
            raise StopReconcile(failed_status("Expired", message))
        if lookup.failure:
            raise StopReconcile(lookup.failure)
        if lookup.run is None:
            raise StopReconcile(pending("WaitingForTarget", f"Waiting until {time_text(expiry)} for {name} to start."))
        return lookup.run

    async def _look_up(self, target: ResourceKey, *, by_id: bool) -> _TargetLookup:
        absent = _TargetLookup(started_at=self._context.clock.now())
        workflow_id, run_id, started_at = target.name, "", 0
        if not by_id:
            execution = await self._cache.fetch(EXECUTION, target)
            if execution and execution.finished:
                return _TargetLookup(failure=_target_finished(target.name))
            if execution is None or not execution.status.get("runId"):
                return absent
            workflow_id, run_id = workflow_id_of(execution), execution.status["runId"]
            started_at = nanoseconds_at(execution.status["startTime"])
        try:
            run = await read_status(self._engine, target.namespace, workflow_id, run_id)
        except NotFound:
            return absent
        except InvalidArgument as malformed:
            return _TargetLookup(failure=failed_status("InvalidSpec", malformed.message))
        started_at = started_at or run.description.workflow_execution_info.start_time.ToNanoseconds()
        return _TargetLookup(run, started_at, _target_finished(target.name) if has_ended(run) else None)

    async def _deliver(self, resource: Resource, spec: SignalSpec, run_id: str) -> None:
        workflow_id = resource.status["workflowId"]
        key = f"key:{spec.deduplication_key}" if spec.deduplication_key else resource.uid
        request = SignalWorkflowExecutionRequest(
            namespace=resource.key.namespace,
            workflow_execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id),
            signal_name=spec.signal_name,
            input=json_payloads(spec.arguments),
            request_id=keyed_id(key, resource.uid, created_at(resource)),
            identity=IDENTITY,
        )
        try:
            await signal_chain(self._engine, request, resource.status["runId"])
        except NotFound:
            raise StopReconcile(_target_finished(workflow_id)) from None

    async def _report(self, resource: Resource, summary: StatusSummary, **fields: str) -> Resource:
        known = {"sequence": str(resource.version), "workflowId": resource.spec.get("workflowId"), **resource.status}
        return await self._context.report(resource, summary, known | fields, Delivered=summary.ready)


def _expiry(resource: Resource, spec: SignalSpec) -> int:
    # The creation timestamp is truncated to the second, and the signal must not expire early.
    return created_at(resource) + int((spec.wait_for_target.seconds + 1) * SECOND)


def _target_finished(target: str) -> StatusSummary:
    return failed_status("TargetFinished", f"The workflow {target} ended before the signal could be delivered.")
