"""What the calls on standalone activities and on standalone Nexus operations have in common."""

from collections.abc import Awaitable, Callable
from typing import Any

from temporalio.api.workflowservice import v1 as api

from perdure_controller.api import removal, starts
from perdure_controller.api.context import HandlerContext
from perdure_controller.machine import standalone
from perdure_controller.machine.state import Run
from perdure_controller.shard.cached_run import CachedRun, Condition, WorkflowEntry
from perdure_controller.shard.deduplication import find_duplicate_start
from perdure_protocol.endpoint import Response, long_poll_timeout
from perdure_protocol.errors import AlreadyExists, CallError, InvalidArgument
from perdure_protocol.validation import check_fields

_WAIT_SECONDS = 20


def start(
    context: HandlerContext,
    run_start: api.StartWorkflowExecutionRequest,
    initialize: Callable[[Run], None],
    response: Callable[..., Response],
    id_taken: Callable[..., Any],
) -> Awaitable[Response]:
    """`response` and `id_taken` are the kind's types for the response, and for the detail of a refusal."""
    runs = context.runs

    def begin(run: Run) -> None:
        standalone.mark(run)
        initialize(run)

    def commit(workflow: WorkflowEntry, current: CachedRun | None) -> Awaitable[Response]:
        if run_id := find_duplicate_start(workflow, run_start.request_id):
            return runs.when_durable(workflow, response(run_id=run_id, started=True))
        if current and current.run.close is None and not current.run.is_standalone:
            return runs.refuse_when_durable(workflow, _id_taken(current.run, id_taken))
        try:
            result = starts.begin(context, workflow, current, run_start, begin)
        except CallError as refusal:
            if current and isinstance(refusal, AlreadyExists):
                return runs.refuse_when_durable(workflow, _id_taken(current.run, id_taken))
            return runs.refuse_when_durable(workflow, refusal)
        return runs.when_durable(workflow, response(run_id=result.cached.run.run_id, started=result.started))

    return runs.with_workflow(run_start.namespace, run_start.workflow_id, commit)


def prepare(context: HandlerContext, run_start: api.StartWorkflowExecutionRequest, workflow_id: str) -> None:
    """Checks the start of the run, and then gives it its id, which the checks refuse to any workflow. Raises Miss."""
    run_start.workflow_id = "unchecked"
    starts.prepare(context, run_start)
    run_start.workflow_id = workflow_id


async def once(context: HandlerContext, request: Any, workflow_id: str, condition: Condition) -> CachedRun | None:
    """The run once the condition holds, or None if the long poll ends first."""
    runs = context.runs
    cached = await runs.find(request.namespace, workflow_id, request.run_id)
    standalone.check_is_standalone(cached.run)
    if condition(cached):
        return cached
    workflow, run_id = cached.workflow, cached.run.run_id
    # A long poll must not keep an evicted run in memory.
    del cached
    await runs.wait(workflow, run_id, condition, long_poll_timeout(_WAIT_SECONDS))
    cached = await runs.find(request.namespace, workflow_id, run_id)
    return cached if condition(cached) else None


async def once_changed(context: HandlerContext, request: Any, workflow_id: str) -> CachedRun | None:
    """For a request to describe, which waits for a change if it has a long poll token."""
    token = request.long_poll_token
    if token and not request.run_id:
        raise InvalidArgument("A long poll token needs a run id.")
    return await once(context, request, workflow_id, lambda now: long_poll_token(now.run) != token)


def long_poll_token(run: Run) -> bytes:
    return b"%d" % run.transitions


async def update(
    context: HandlerContext, request: Any, workflow_id: str, transition: Callable[[Run, Any], None]
) -> None:
    check_fields(request)

    def apply(run: Run) -> None:
        standalone.check_is_standalone(run)
        transition(run, request)

    await context.runs.update(request.namespace, workflow_id, request.run_id, apply)


async def terminate(context: HandlerContext, request: Any, workflow_id: str) -> None:
    await update(context, request, workflow_id, standalone.terminate)


async def delete(context: HandlerContext, request: Any, workflow_id: str) -> None:
    cached = await context.runs.find(request.namespace, workflow_id, request.run_id)
    standalone.check_is_standalone(cached.run)
    deletion = api.DeleteWorkflowExecutionRequest(namespace=request.namespace)
    target = deletion.workflow_execution
    target.workflow_id, target.run_id = workflow_id, request.run_id
    await removal.delete(context, deletion)


def _id_taken(current: Run, detail: Callable[..., Any]) -> AlreadyExists:
    state = "is already running" if current.close is None else "has ended, and the id reuse policy refuses another"
    message = f"{current.workflow_id} {state}. RunId: {current.run_id}."
    return AlreadyExists(message, detail(start_request_id=current.start_request_id, run_id=current.run_id))
