"""Transfer tasks: the offers that tell Matching of waiting work, and the poll responses that workers receive.

Both are derived from the state, so a task is durable until its start commits, and can be offered any number of times.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueResponse, PollWorkflowTaskQueueResponse

from perdure_controller.machine import activities, nexus_operations, outbox, updates, versioning, workflow_tasks
from perdure_controller.machine.record_format import WorkflowTask
from perdure_controller.machine.state import ActivityState, OperationState, Run
from perdure_protocol import limits
from perdure_protocol.conversions import set_time
from perdure_protocol.names import WATCHING_ACTIVITIES
from perdure_protocol.proto.roles_pb2 import Partition, Task, TaskToken
from perdure_protocol.proto.worker_pb2 import EagerActivity

WORKFLOW = TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW
ACTIVITY = TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY
NEXUS = TaskQueueType.TASK_QUEUE_TYPE_NEXUS


class QueueKey(NamedTuple):
    """A Partition that can key a dict."""

    namespace: str
    task_queue: str
    kind: TaskQueueType.ValueType
    sticky: bool = False
    pinned_version: str = ""

    @classmethod
    def of(cls, partition: Partition) -> "QueueKey":
        return cls(
            partition.namespace, partition.task_queue, partition.kind, partition.sticky, partition.pinned_version
        )

    def partition(self) -> Partition:
        return Partition(**self._asdict())


class DispatchedTask(Struct):
    """A workflow task that still lacks its events: those from `first` up to `end`, and then the transient ones."""

    response: PollWorkflowTaskQueueResponse
    first: int
    end: int
    transient_events: list[HistoryEvent]


def waiting(run: Run) -> Iterator[tuple[QueueKey, Task]]:
    yield from _waiting(run, True, run.activities.values())
    if run.operations:
        yield from _waiting_nexus_tasks(run, run.operations.values())


def running(run: Run) -> Iterator[tuple[QueueKey, bool]]:
    """The queue of each task that a worker has, and whether the task only watches."""
    if run.task is not None and run.task.started_event_id:
        yield _workflow_queue(run, ""), False
    for activity in run.activities.values():
        if activity.progress.started_at:
            yield activity_queue(activity), activity.options.activity_type.name in WATCHING_ACTIVITIES


def activity_queue(activity: ActivityState) -> QueueKey:
    return QueueKey(activity.namespace, activity.resolved_options.task_queue, ACTIVITY)


def nexus_queue(operation: OperationState) -> QueueKey:
    return QueueKey(operation.progress.namespace, operation.progress.task_queue, NEXUS)


def has_new_tasks(run: Run) -> bool:
    """A quick way to tell that `newly_waiting` would find nothing."""
    for activity in run.effects.activities.values():
        if not activity.progress.started_at:
            return True
    return bool(run.queries or run.effects.operations) or (run.effects.workflow_task and workflow_tasks.is_waiting(run))


def newly_waiting(run: Run) -> Iterator[tuple[QueueKey, Task]]:
    """The tasks that the last transition made ready."""
    yield from _waiting(run, run.effects.workflow_task, run.effects.activities.values())
    if run.effects.operations:
        yield from _waiting_nexus_tasks(run, run.effects.operations.values())
    if run.queries and run.task is None and run.previous_started_event_id:
        for id, query in run.queries.items():
            if not query.offered:
                query.offered, query.taken = True, False
                task = _task(run, 0, 0, run.now)
                task.query_id = id
                yield _workflow_queue(run, "" if run.close else run.progress.sticky_queue), task


def workflow_task(run: Run, task: WorkflowTask, *, partial: bool) -> DispatchedTask:
    response = _response(run, _token(run, task.scheduled_event_id, task.attempt, task.started_at))
    response.started_event_id = task.started_event_id
    response.attempt = task.attempt
    set_time(response.scheduled_time, task.scheduled_at)
    set_time(response.started_time, run.now)
    room = limits.TASK_MESSAGE_BYTES
    for id, query in run.queries.items():
        if room <= 0:
            break
        if not (query.offered and query.taken):
            room -= query.size
            response.queries[id].CopyFrom(query.request)
    if run.admitted:
        response.messages.extend(updates.send(run, task))
    first = run.previous_started_event_id + 1 if partial else 1
    return DispatchedTask(response, first, run.next_event_id, task.transient_events.copy())


def query_task(run: Run, id: str, *, partial: bool) -> DispatchedTask:
    token = _token(run, 0, 1, 0)
    token.query_id = id
    response = _response(run, token)
    response.attempt = 1
    query = run.queries[id]
    query.taken = True
    response.query.CopyFrom(query.request)
    return DispatchedTask(response, run.next_event_id if partial else 1, run.next_event_id, [])


def activity_task(run: Run, activity: ActivityState, into: PollActivityTaskQueueResponse) -> None:
    scheduled, progress = activity.scheduled, activity.progress
    attempt = progress.attempt
    token = _token(run, activity.id, attempt, progress.started_at)
    if activity.namespace != run.namespace:
        token.worker_namespace = activity.namespace
    into.MergeFromString(activity.resolved_options.task_fields)
    into.task_token = token.SerializeToString()
    into.workflow_namespace = run.namespace
    into.workflow_type.name = run.workflow_type
    execution = into.workflow_execution
    execution.workflow_id, execution.run_id = run.workflow_id, run.run_id
    into.activity_id = scheduled.activity_id
    into.scheduled_event_id = activity.id
    into.attempt = attempt
    set_time(into.started_time, run.now)
    set_time(into.scheduled_time, progress.first_scheduled_at)
    set_time(into.current_attempt_scheduled_time, progress.scheduled_at)
    if scheduled.input is not None:
        into.input.MergeFromString(scheduled.input)
    if scheduled.header is not None:
        into.header.MergeFromString(scheduled.header)
    if progress.heartbeat_at:
        into.heartbeat_details.MergeFromString(progress.heartbeat_details or b"")
    if run.priority.ByteSize():
        into.priority.CopyFrom(outbox.inherit_priority(activity.options.priority, run.priority))


def eager_activity(run: Run, activity: ActivityState, into: EagerActivity) -> None:
    """What Perdure's worker lacks to build the task of an activity from its own command."""
    options, progress = activity.resolved_options, activity.progress
    into.scheduled_event_id = activity.id
    into.activity_id = activity.scheduled.activity_id
    into.task_token = _token(run, activity.id, progress.attempt, progress.started_at).SerializeToString()
    into.start_to_close_timeout = options.start_to_close
    into.heartbeat_timeout = options.heartbeat


def _waiting(run: Run, with_workflow_task: bool, among: Iterable[ActivityState]) -> Iterator[tuple[QueueKey, Task]]:
    task = run.task
    if with_workflow_task and task is not None and workflow_tasks.is_waiting(run):
        offer = _task(run, task.scheduled_event_id, task.attempt, task.scheduled_at)
        yield _workflow_queue(run, task.sticky_queue), offer
    for activity in among:
        progress = activity.progress
        if activities.is_waiting(run, activity) and activity.id in run.activities:
            offer = _task(run, activity.id, progress.attempt, progress.scheduled_at)
            if activity.options.HasField("priority"):
                offer.priority.MergeFrom(activity.options.priority)
            queue = activity_queue(activity)
            if queue.namespace != run.namespace:
                offer.namespace = run.namespace
            yield queue, offer


def _waiting_nexus_tasks(run: Run, among: Iterable[OperationState]) -> Iterator[tuple[QueueKey, Task]]:
    """A caller's priority and deployment version have no say on the handler's queue."""
    for operation in among:
        if nexus_operations.is_waiting(run, operation):
            offer = Task(
                namespace=run.namespace,
                workflow_id=run.workflow_id,
                run_id=run.run_id,
                scheduled_event_id=operation.id,
                attempt=operation.progress.attempt,
                scheduled_at=operation.progress.scheduled_at,
            )
            yield nexus_queue(operation), offer


def _workflow_queue(run: Run, sticky_queue: str) -> QueueKey:
    return QueueKey(run.namespace, sticky_queue or run.task_queue, WORKFLOW, bool(sticky_queue))


def _task(run: Run, scheduled_event_id: int, attempt: int, scheduled_at: int) -> Task:
    return Task(
        workflow_id=run.workflow_id,
        run_id=run.run_id,
        scheduled_event_id=scheduled_event_id,
        attempt=attempt,
        scheduled_at=scheduled_at,
        priority=run.priority,
        prefer_ramping=versioning.prefers_ramping(run),
    )


def _token(run: Run, scheduled_event_id: int, attempt: int, started_at: int) -> TaskToken:
    return TaskToken(
        namespace=run.namespace,
        workflow_id=run.workflow_id,
        run_id=run.run_id,
        scheduled_event_id=scheduled_event_id,
        attempt=attempt,
        started_at=started_at,
    )


def _response(run: Run, token: TaskToken) -> PollWorkflowTaskQueueResponse:
    response = PollWorkflowTaskQueueResponse(
        task_token=token.SerializeToString(), previous_started_event_id=run.previous_started_event_id
    )
    execution = response.workflow_execution
    execution.workflow_id, execution.run_id = run.workflow_id, run.run_id
    response.workflow_type.name = run.workflow_type
    response.workflow_execution_task_queue.CopyFrom(run.options.task_queue)
    return response
