"""The workflow that runs a definition: its steps, then compensation if they did not succeed, then `finally`."""

import asyncio
from typing import Any

from perdure import context
from perdure.definitions.cancel_scope import shielded, within
from perdure.definitions.lineage import Lineage
from perdure.definitions.loading import Definition, load
from perdure.definitions.progress import Error, Progress, StepResult
from perdure.definitions.report import ProgressReporter
from perdure.definitions.steps import StepFailed, StepRunner
from perdure.failures import ActivityError, ApplicationError, Cancelled, ChildError, TimedOut
from perdure.workflows import workflow
from perdure_model.definition.input_schema import BadInput, checked_input
from perdure_model.definition.summary import TIMED_OUT
from perdure_protocol import names


@workflow(name="perdure.definition")
async def interpret(input: Any = None, carried_over: bytes | None = None) -> Any:
    info = context.info()
    definition = load(info.raw_header[names.DEFINITION_HEADER].data)
    progress = _progress(definition, input, carried_over)
    reporter = ProgressReporter(definition.plan, progress)
    lineage = Lineage(progress, definition.plan.revision)
    steps = StepRunner(definition, progress, lineage, reporter)
    cause = None if progress.outcome else await _run_steps(definition, progress, steps, lineage.now())
    if progress.outcome != "Succeeded" and progress.to_undo:
        await shielded(steps.compensate())
    if definition.plan.final_steps:
        await shielded(steps.run_final())
    reporter.publish()
    if progress.outcome == "Cancelled":
        raise Cancelled("It was cancelled")
    if failure := progress.failure or _final_failure(definition, progress):
        message = f"Step {failure['step']} failed: {failure['message']}" if failure["step"] else failure["message"]
        raise ApplicationError(message, type=failure["type"]) from cause
    return progress.output


async def _run_steps(definition: Definition, progress: Progress, steps: StepRunner, now: float) -> BaseException | None:
    """Runs the main steps and sets the outcome. Returns the cause of a failure, for its traceback."""
    seconds = definition.plan.timeout_seconds
    if seconds is not None:
        seconds = max(progress.began + seconds - now, 0)
    try:
        progress.output = await within(seconds, steps.run_main())
        progress.outcome = "Succeeded"
    except asyncio.CancelledError:
        progress.outcome = "Cancelled"
    except TimedOut:
        message = f"The steps took longer than {definition.plan.spec.timeout}."
        progress.outcome, progress.failure = "TimedOut", Error(message=message, type=TIMED_OUT, step=None)
    except StepFailed as failed:
        progress.outcome, progress.failure = "Failed", failed.error
        if isinstance(failed.__cause__, ActivityError | ChildError):
            return failed.__cause__
    return None


def _progress(definition: Definition, input: Any, carried_over: bytes | None) -> Progress:
    info = context.info()
    if carried_over:
        earlier = Progress.from_bytes(carried_over)
        if earlier.written_by == info.continued_run_id:
            # A rerun has an id of its own.
            earlier.run["id"] = info.workflow_id
            return earlier
        # A retry is given the failed run's arguments, but what they record has been compensated since.
        input = earlier.input
    try:
        input = checked_input(definition.plan.spec.input_schema, input, definition.plan.revision)
    except BadInput as error:
        raise ApplicationError(str(error), type="InvalidInput", non_retryable=True) from None
    started = info.start_time.isoformat()
    run = {
        "id": info.workflow_id,
        "runId": info.run_id,
        "name": info.workflow_type,
        "namespace": info.namespace,
        "startTime": started,
        "scheduledTime": info.search_attributes.get("TemporalScheduledStartTime", started),
    }
    steps = {name: StepResult(state="Pending", output=None, error=None) for name in definition.steps}
    return Progress(input, run, context.now().timestamp(), steps)


def _final_failure(definition: Definition, progress: Progress) -> Error | None:
    errors = (progress.steps[step.name]["error"] for step in definition.plan.final_steps if not step.continue_on_error)
    return next(filter(None, errors), None)
