"""Makes waits for updates and queries end as Temporal's SDKs expect, on Temporal's gRPC services.

Other waits, and all on Perdure's own stream, are answered before the caller's deadline; see `long_poll_timeout`.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from temporalio.api.workflowservice import v1 as api

from perdure_operator.frontend.sdks import calling_sdk
from perdure_protocol import calls
from perdure_protocol.conversions import convert
from perdure_protocol.endpoint import Call, Handlers, Request, Response, Routes, deadline, long_poll_timeout
from perdure_protocol.errors import CallError, FailedPrecondition
from perdure_protocol.partitions import WORKFLOW
from perdure_protocol.proto.roles_pb2 import Partition
from perdure_protocol.util.clock import Clock
from perdure_protocol.util.promise import Promise, attempt
from perdure_protocol.util.units import SECOND

# Temporal's 20 seconds without a poll, after the minute for which the last poll may have waited.
_WORKER_ABSENCE = 80 * SECOND


def wrap_handlers(handlers: Handlers, routes: Routes, clock: Clock) -> None:
    """Call this after the handlers of updates and queries have been added."""
    updates: list[Call[Any, Any]] = [calls.UPDATE, calls.POLL_UPDATE, calls.UPDATE_WITH_START]
    for call in updates:
        handlers.add(call, partial(_until_deadline, handlers.handler(call)))
    handlers.add(calls.QUERY, partial(_query, handlers.handler(calls.QUERY), routes, clock))


def _until_deadline(handler: Callable[[Request], Awaitable[Response]], request: Request) -> Promise[Response]:
    """An SDK retries indefinitely after an early answer, so let gRPC cancel the call at its deadline instead."""
    # Hides the deadline from the handler, for Temporal's SDKs only.
    token = deadline.set(None if calling_sdk.get() else deadline.get())
    try:
        return attempt(handler, request)
    finally:
        deadline.reset(token)


def _query(
    handler: Callable[[api.QueryWorkflowRequest], Awaitable[api.QueryWorkflowResponse]],
    routes: Routes,
    clock: Clock,
    request: api.QueryWorkflowRequest,
) -> Awaitable[api.QueryWorkflowResponse]:
    if calling_sdk.get() is None or deadline.get() is None:
        return handler(request)
    return _answer_or_explain(handler, routes, clock, request)


async def _answer_or_explain(
    handler: Callable[[api.QueryWorkflowRequest], Awaitable[api.QueryWorkflowResponse]],
    routes: Routes,
    clock: Clock,
    request: api.QueryWorkflowRequest,
) -> api.QueryWorkflowResponse:
    """Fails just before the deadline, with Temporal's message, if the query is waiting because no worker polls."""
    answer = asyncio.ensure_future(attempt(handler, request))
    try:
        # Until just before the caller's deadline. The answer may also arrive during the check that follows.
        await asyncio.wait([answer], timeout=long_poll_timeout(math.inf))
        if not answer.done() and await _lacks_worker(routes, clock, request) and not answer.done():
            raise FailedPrecondition("no poller seen for task queue recently, worker may be down")
        return await answer
    finally:
        answer.cancel()


async def _lacks_worker(routes: Routes, clock: Clock, query: api.QueryWorkflowRequest) -> bool:
    with contextlib.suppress(CallError):
        history = routes.history(query.namespace, query.execution.workflow_id)
        run = await history.call(calls.DESCRIBE, convert(query, api.DescribeWorkflowExecutionRequest))
        # A query that goes with a pending workflow task waits for that task, on Temporal too.
        if not run.HasField("pending_workflow_task"):
            task_queue = run.execution_config.task_queue.name
            partition = Partition(namespace=query.namespace, task_queue=task_queue, kind=WORKFLOW)
            last_poll = await routes.matching(partition).call(calls.GET_LAST_POLL, partition)
            return clock.now() - last_poll.time > _WORKER_ABSENCE
    return False
