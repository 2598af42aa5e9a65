"""Beginning a run, and deciding whether a workflow id may have another."""

import hashlib
import itertools
from enum import Enum, auto

from temporalio.api.enums.v1 import ContinueAsNewInitiator, EventType, TaskQueueKind
from temporalio.api.enums.v1 import WorkflowIdConflictPolicy as Conflict
from temporalio.api.enums.v1 import WorkflowIdReusePolicy as Reuse
from temporalio.api.errordetails.v1 import WorkflowExecutionAlreadyStartedFailure
from temporalio.api.history.v1 import WorkflowExecutionStartedEventAttributes as Options
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

from perdure_controller.machine import history, receipts, retries, streams
from perdure_controller.machine.appliers import digest
from perdure_controller.machine.cron import next_cron_time
from perdure_controller.machine.state import Run
from perdure_protocol.conversions import convert, duration, duration_ns, nanos, set_time, timestamp
from perdure_protocol.errors import AlreadyExists
from perdure_protocol.proto.roles_pb2 import StartChildRequest
from perdure_protocol.util.units import SECOND

_NORMAL_QUEUE = TaskQueueKind.TASK_QUEUE_KIND_NORMAL
_DEFAULT_TASK_TIMEOUT = 10 * SECOND
_MAX_TASK_TIMEOUT = 120 * SECOND
_INHERITED_UPDATES = 1000


class StartDecision(Enum):
    START = auto()
    USE_EXISTING = auto()
    REPLACE = auto()


def new_run_id(now: int, unique: str) -> str:
    """A version 7 UUID, as Temporal's are, with its random bits taken from any unique string."""
    bits = hashlib.blake2b(unique.encode(), digest_size=10).hexdigest()
    millisecond = f"{now // 1_000_000:012x}"
    variant = "89ab"[int(bits[3], 16) % 4]
    return f"{millisecond[:8]}-{millisecond[8:]}-7{bits[:3]}-{variant}{bits[4:7]}-{bits[7:19]}"


def apply_id_policies(current: Run | None, request: StartWorkflowExecutionRequest) -> StartDecision:
    """The conflict policy governs an open run with the same id; the reuse policy, a closed one."""
    if current is None:
        return StartDecision.START
    reuse, conflict = request.workflow_id_reuse_policy, request.workflow_id_conflict_policy
    if current.close is None:
        if conflict == Conflict.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING:
            return StartDecision.USE_EXISTING
        if (
            conflict == Conflict.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING
            or reuse == Reuse.WORKFLOW_ID_REUSE_POLICY_TERMINATE_IF_RUNNING
        ):
            return StartDecision.REPLACE
        reason = "Workflow execution is already running."
    elif reuse == Reuse.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE:
        reason = "Workflow execution already finished, and the id reuse policy rejects duplicates."
    elif (
        reuse == Reuse.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE_FAILED_ONLY
        and current.close.event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED
    ):
        reason = "Workflow execution already finished successfully, and the id may be reused only after a failure."
    else:
        return StartDecision.START
    raise AlreadyExists(
        f"{reason} WorkflowId: {current.workflow_id}, RunId: {current.run_id}.",
        WorkflowExecutionAlreadyStartedFailure(
            start_request_id=current.start_request_id,
            run_id=current.run_id,
            first_execution_run_id=current.options.first_execution_run_id,
        ),
    )


def start(request: StartWorkflowExecutionRequest, run_id: str, now: int, child: StartChildRequest | None = None) -> Run:
    """The first run of a chain. The caller schedules its first workflow task."""
    options = convert(request, Options, first_execution_run_id=run_id, attempt=1)
    delay = duration_ns(request.workflow_start_delay) if request.HasField("workflow_start_delay") else 0
    if request.cron_schedule:
        options.initiator = ContinueAsNewInitiator.CONTINUE_AS_NEW_INITIATOR_CRON_SCHEDULE
        delay = next_cron_time(request.cron_schedule, now) - now
    if request.HasField("workflow_execution_timeout") and (limit := duration_ns(request.workflow_execution_timeout)):
        options.workflow_execution_expiration_time.CopyFrom(timestamp(now + delay + limit))
    if child:
        options.parent_workflow_namespace = child.parent.namespace
        options.parent_workflow_execution.CopyFrom(child.parent.execution)
        options.parent_initiated_event_id = child.parent.initiated_event_id
        options.root_workflow_execution.CopyFrom(child.parent.root)
        if child.HasField("pinned_version"):
            options.inherited_pinned_version.CopyFrom(child.pinned_version)
    run = Run(request.namespace, request.workflow_id, run_id)
    run.start_request_id = request.request_id
    if child:
        run.depth = child.parent.depth + 1
        run.progress.lenders.extend(child.lenders)
    run.now = now
    begin(run, options, delay)
    if request.HasField("user_metadata"):
        run.start.user_metadata.CopyFrom(request.user_metadata)
    if links := request.links:
        run.start.links.extend(links)
    return run


def new_successor(predecessor: Run, run_id: str) -> Run:
    """An empty run that knows which signals and updates its predecessor has accepted."""
    run = Run(predecessor.namespace, predecessor.workflow_id, run_id)
    run.tuning = predecessor.tuning
    run.now = predecessor.now
    latest = list(itertools.islice(reversed(predecessor.request_digests), run.tuning.inherited_requests))
    latest.reverse()
    run.request_digests = dict.fromkeys(latest)
    update_ids = list(predecessor.updates)[-_INHERITED_UPDATES:]
    run.earlier_updates = [*predecessor.earlier_updates, *map(digest, update_ids)][-_INHERITED_UPDATES:]
    run.start_request_id = predecessor.start_request_id
    run.depth = predecessor.depth
    run.progress.lenders.extend(predecessor.progress.lenders)
    receipts.mark_exported(run)
    streams.inherit(run, predecessor)
    return run


def begin(run: Run, options: Options, delay: int) -> None:
    options.workflow_id = run.workflow_id
    options.original_execution_run_id = run.run_id
    options.task_queue.kind = _NORMAL_QUEUE
    if options.HasField("retry_policy"):
        retries.fill_defaults(options.retry_policy)
    _fill_timeouts(options)
    if delay:
        options.first_workflow_task_backoff.CopyFrom(duration(delay))
        run.progress.first_task_at = run.now + delay
    history.append(run, options)
    if run.run_timeout:
        set_timeout(run, run.now + delay, nanos(options.workflow_execution_expiration_time))


def set_timeout(run: Run, begins_at: int, chain_ends_at: int) -> None:
    if limit := run.run_timeout:
        run.progress.times_out_at = min(begins_at + limit, chain_ends_at or begins_at + limit)


def _fill_timeouts(options: Options) -> None:
    chain, run = duration_ns(options.workflow_execution_timeout), duration_ns(options.workflow_run_timeout)
    if chain and not 0 < run <= chain:
        run = chain
        options.workflow_run_timeout.CopyFrom(duration(run))
    task = min(duration_ns(options.workflow_task_timeout) or _DEFAULT_TASK_TIMEOUT, _MAX_TASK_TIMEOUT)
    set_time(options.workflow_task_timeout, min(task, run or task))
