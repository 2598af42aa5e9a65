"""Retries that the interpreter makes itself: those of every step but activity and http."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from perdure.definitions.containers import jobs, resources
from perdure.definitions.errors import explain, step_error
from perdure.definitions.progress import Attempts
from perdure.definitions.run_state import RunState
from perdure.failures import ActivityError, ApplicationError, Cancelled, ChildError, Failure, Terminated
from perdure_model.definition.actions import CompiledAction
from perdure_model.definition.expression.nodes import Scope
from perdure_model.definition.expression.times import Duration
from perdure_protocol.util.units import SECOND

# These are non-retryable for the activity that waited, but a new Job or object may succeed.
_FAILED_IN_CLUSTER = (jobs.FAILED, resources.FAILED)


def first_attempt(action: CompiledAction, began: float) -> Attempts:
    return Attempts(number=1, begins=began, backoff=action.retry.initial_interval.seconds if action.retry else 0)


async def with_retries(
    run: RunState,
    action: CompiledAction,
    attempt: Callable[[], Awaitable[Any]],
    attempts: Attempts,
    timeout_at: float | None,
    row: str,
    variables: Scope,
) -> Any:
    """Keeps `attempts` current, so that the next run of the chain can go on from it."""
    now = run.lineage.now
    if attempts["number"] > 1 and attempts["begins"] > now():
        await asyncio.sleep(attempts["begins"] - now())
    while True:
        try:
            return await attempt()
        except Failure as failure:
            retry, backoff = action.retry, attempts["backoff"]
            too_late = timeout_at is not None and now() + backoff >= timeout_at
            if retry is None or too_late or not _may_retry(run, action, failure, attempts, variables):
                raise
            message = f"Attempt {attempts['number']} failed: {explain(failure)[0]}"
        max_backoff = retry.max_interval.seconds if retry.max_interval else 100 * retry.initial_interval.seconds
        attempts["number"] += 1
        attempts["begins"] = now() + backoff
        attempts["backoff"] = min(backoff * retry.backoff_coefficient, max_backoff)
        with run.reporter.waiting(row, "Timer", message):
            await asyncio.sleep(backoff)
        attempts["begins"] = now()


def _may_retry(run: RunState, action: CompiledAction, failure: Failure, attempts: Attempts, variables: Scope) -> bool:
    assert action.retry
    number = attempts["number"]
    cause = failure.cause if isinstance(failure, ActivityError | ChildError) else failure
    if number == action.retry.max_attempts or isinstance(cause, Cancelled | Terminated):
        return False
    error = step_error(failure, None)
    if explain(failure)[1] in action.retry.non_retryable_errors:
        return False
    if isinstance(cause, ApplicationError) and cause.non_retryable and cause.type not in _FAILED_IN_CLUSTER:
        return False
    if action.retry_when is None:
        return True
    failed = {
        "error": {"message": error["message"], "type": error["type"], "exitCode": error.get("exitCode")},
        "attempt": number,
        "attemptDuration": Duration(round((run.lineage.now() - attempts["begins"]) * SECOND)),
    }
    return run.evaluator.holds(action.retry_when, variables | failed)
