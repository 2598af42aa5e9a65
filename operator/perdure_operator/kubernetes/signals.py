"""Reconciles WorkflowSignals: delivers each once, and one target's in the order of their creation."""

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import SignalWorkflowExecutionRequest

from perdure_operator.kubernetes.api import Key, Resource, nanoseconds_at
from perdure_operator.kubernetes.claims import workflow_id_of
from perdure_operator.kubernetes.context import Context
from perdure_operator.kubernetes.follower import first_run_id_of, has_ended, look_up, run_id_of
from perdure_operator.kubernetes.signal_lines import Lines, created_at, target_of
from perdure_operator.kubernetes.starting import IDENTITY, json_payloads
from perdure_operator.kubernetes.verdict import Halt, pending
from perdure_operator.kubernetes.work_queue import WorkQueue
from perdure_protocol import calls
from perdure_protocol.clock import SECOND
from perdure_protocol.errors import InvalidArgument, NotFound
from perdure_protocol.proto.worker_pb2 import RunStatus
from perdure_protocol.resources.checking import InvalidResource, parse
from perdure_protocol.resources.kinds import EXECUTION, SIGNAL
from perdure_protocol.resources.signal import SignalSpec
from perdure_protocol.schedules import time_text
from perdure_protocol.viewing.standing import Verdict, failed

# Nothing announces the start of a workflow that has no resource.
_SHORTEST_POLL_SECONDS = 1
_LONGEST_POLL_SECONDS = 10


class Signals:
    """Its queue's keys are targets."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._engine, self._cache = context.engine, context.cache
        self._lines = Lines(self._cache)
        self._awaited: set[Key] = set()
        self.queue = WorkQueue(f"{SIGNAL.name} to", self._reconcile, context.background)
        self._cache.listen(SIGNAL, self._signal_changed)
        self._cache.listen(EXECUTION, self._execution_changed)

    def _signal_changed(self, resource: Resource) -> None:
        if resource.finished:
            self._cache.forget(resource)
        else:
            self._lines.note(resource)
            self.queue.mark(target_of(resource))

    def _execution_changed(self, resource: Resource) -> None:
        for target in (resource.key, Key(resource.key.namespace, workflow_id_of(resource))):
            if target in self._awaited:
                self.queue.mark(target)

    async def _reconcile(self, target: Key) -> float | None:
        self._awaited.add(target)
        waiting: list[Resource] = []
        # The ways of naming the target that have found nothing, so that the rest of the line need not ask again.
        absent: set[bool] = set()
        for resource in await self._lines.of(target):
            if not (await self._attempt(resource, waiting[0] if waiting else None, absent)).finished:
                waiting.append(resource)
        if not waiting:
            self._lines.tidy(target)
            self._awaited.discard(target)
            return None
        age = (self._context.clock.now() - created_at(waiting[-1])) / SECOND
        return min(max(age / 10, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)

    async def _attempt(self, resource: Resource, behind: Resource | None, absent: set[bool]) -> Resource:
        try:
            spec = parse(SignalSpec, resource.spec)
            if "runId" not in resource.status:
                run = await self._find_target(resource, spec, absent)
                if behind:
                    raise Halt(pending("Queued", f"The signal {behind.key.name} goes first."))
                # Recorded first, so that after a crash the signal cannot go to a later workflow with the same id.
                workflow_id = run.description.workflow_execution_info.execution.workflow_id
                delivering = pending("Delivering", "The signal is being delivered.")
                resource = await self._report(resource, delivering, workflowId=workflow_id, runId=first_run_id_of(run))
            await self._deliver(resource, spec)
        except (InvalidResource, InvalidArgument) as invalid:
            return await self._report(resource, failed("InvalidSpec", str(invalid)))
        except Halt as halt:
            return await self._report(resource, halt.verdict)
        message = f"The workflow {resource.status['workflowId']} has the signal."
        delivered = Verdict("Delivered", "Delivered", message, ready=True)
        return await self._report(resource, delivered, deliveryTime=time_text(self._context.clock.now()))

    async def _find_target(self, resource: Resource, spec: SignalSpec, absent: set[bool]) -> RunStatus:
        """Its open run. Raises Halt."""
        target, by_id = target_of(resource), bool(spec.workflow_id)
        run, started_at = (None, 0) if by_id in absent else await self._look_up(target, by_id=by_id)
        if run:
            started_at = started_at or run.description.workflow_execution_info.start_time.ToNanoseconds()
        else:
            absent.add(by_id)

        # The time of creation is cut to the second.
        expiry = created_at(resource) + int((spec.wait_for_target.seconds + 1) * SECOND)
        if (started_at if run else self._context.clock.now()) > expiry:
            raise Halt(failed("Expired", f"The workflow {target.name} did not start within {spec.wait_for_target}."))
        if run is None:
            raise Halt(pending("WaitingForTarget", f"Waiting until {time_text(expiry)} for {target.name} to start."))
        if has_ended(run):
            raise Halt(_too_late(target.name))
        return run

    async def _look_up(self, target: Key, *, by_id: bool) -> tuple[RunStatus | None, int]:
        """With the time at which its resource says that it started. Raises Halt."""
        if by_id:
            return await look_up(self._engine, *target), 0
        execution = await self._cache.fetch(EXECUTION, target)
        if execution and execution.finished:
            raise Halt(_too_late(target.name))
        if execution is None or not (run_id := execution.status.get("runId")):
            return None, 0
        run = await look_up(self._engine, target.namespace, workflow_id_of(execution), run_id)
        return run, nanoseconds_at(execution.status["startTime"])

    async def _deliver(self, resource: Resource, spec: SignalSpec) -> None:
        namespace, workflow_id, first_run_id = (
            resource.key.namespace,
            resource.status["workflowId"],
            resource.status["runId"],
        )
        while True:
            latest = await look_up(self._engine, namespace, workflow_id)
            if latest and first_run_id_of(latest) != first_run_id:
                latest = None
            # Sent to a closed run too: it accepts a signal that it already has.
            request = SignalWorkflowExecutionRequest(
                namespace=namespace,
                workflow_execution=WorkflowExecution(
                    workflow_id=workflow_id, run_id=run_id_of(latest) if latest else first_run_id
                ),
                signal_name=spec.signal_name,
                input=json_payloads(spec.arguments),
                request_id=f"key:{spec.deduplication_key}" if spec.deduplication_key else resource.uid,
                identity=IDENTITY,
            )
            try:
                await self._engine.call(calls.SIGNAL, request)
                return
            except NotFound:
                if latest is None or has_ended(latest):
                    raise Halt(_too_late(workflow_id)) from None

    async def _report(self, resource: Resource, verdict: Verdict, **fields: str) -> Resource:
        known = {"sequence": str(resource.version), "workflowId": resource.spec.get("workflowId"), **resource.status}
        return await self._context.reporter.report(resource, verdict, known | fields, {"Delivered": verdict.ready})


def _too_late(target: str) -> Verdict:
    return failed("TargetFinished", f"The workflow {target} ended before the signal could be delivered.")
