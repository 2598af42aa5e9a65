"""Does one action, with its retries and timeouts."""

import asyncio
import base64
import functools
from typing import Any, NamedTuple

import perdure
from perdure.definitions import jobs
from perdure.definitions.activities import send_request
from perdure.definitions.crew import within
from perdure.definitions.job_step import JobAttempt, Vanished
from perdure.definitions.loading import Definition
from perdure.definitions.report import Reporter, Wait
from perdure_protocol import limits, names
from perdure_protocol.definition.actions import Action, wake_time
from perdure_protocol.definition.summary import TIMED_OUT, WaitingFor
from perdure_protocol.resources.base import RetryPolicy

_THREE_ATTEMPTS = RetryPolicy()
_ONE_ATTEMPT = RetryPolicy.model_validate({"maxAttempts": 1})
_NAMES = ("name", "task_queue", "namespace", "workflow_id")
_WAITS_FOR: dict[str, WaitingFor] = {
    "sleep": "Timer",
    "waitForSignal": "Signal",
    "signal": "Delivery",
    "workflow": "Child",
}


class Work(NamedTuple):
    step: str
    # Tells this from the step's other items, and from its compensation.
    suffix: str
    action: Action
    arguments: dict[str, Any]
    began: float


def is_resumable(action: Action) -> bool:
    """Whether the next run of the chain can take it up from no more than when it began."""
    return action.kind in ("sleep", "waitForSignal") and not action.retry


def explain(error: Exception) -> tuple[str, str]:
    """A failure's message and type, as definitions know them."""
    while isinstance(error, perdure.ActivityError | perdure.ChildError) and isinstance(error.cause, Exception):
        error = error.cause
    if isinstance(error, perdure.ApplicationError):
        return error.message, "Timeout" if error.type == TIMED_OUT else error.type
    return str(error), "Timeout" if isinstance(error, perdure.TimedOut) else type(error).__name__


class Performer:
    def __init__(self, definition: Definition, reporter: Reporter) -> None:
        self._definition = definition
        self._reporter = reporter

    async def perform(self, work: Work) -> Any:
        action, arguments = work.action, work.arguments
        for field in _NAMES:
            if (name := arguments.get(field)) is not None and not 0 < len(name.encode()) <= limits.NAME_BYTES:
                message = f"The {field.replace('_', ' ')} must have from 1 to {limits.NAME_BYTES} bytes."
                raise perdure.ApplicationError(message, type="InvalidName")
        # The engine retries activities itself, at no cost in events.
        if action.kind == "activity":
            activity = _activity(work.step, action, arguments["name"], arguments["task_queue"], arguments["namespace"])
            output = await activity(*arguments["args"])
        elif action.kind == "http":
            output = await _activity(work.step, action, send_request.name, None, None)(arguments)
        else:
            output = await self._with_a_person(work)
        return base64.b64encode(output).decode() if isinstance(output, bytes) else output

    async def _with_a_person(self, work: Work) -> Any:
        while True:
            try:
                return await self._with_retries(work)
            except Vanished as vanished:
                if not await self._reporter.should_retry(f"Step {work.step} may or may not have run. {vanished}"):
                    return None
                work = work._replace(began=_now())

    async def _with_retries(self, work: Work) -> Any:
        action = work.action
        retry = action.retry or _ONE_ATTEMPT
        pause = retry.initial_interval.seconds
        longest_pause = retry.max_interval.seconds if retry.max_interval else 100 * pause
        gives_up = [work.began + action.total_seconds] if action.total_seconds else []
        attempt, began = 1, work.began
        while True:
            deadlines = gives_up + ([began + action.attempt_seconds] if action.attempt_seconds else [])
            try:
                return await self._attempt(work, began, max(min(deadlines) - _now(), 0.001) if deadlines else None)
            except perdure.Failure as failure:
                too_late = any(_now() + pause >= moment for moment in gives_up)
                if too_late or attempt == retry.max_attempts or not _may_retry(failure, retry):
                    raise
                self._waiting_for(work, "Timer", f"Attempt {attempt} failed: {explain(failure)[0]}")
            await asyncio.sleep(pause)
            attempt, began, pause = attempt + 1, _now(), min(pause * retry.backoff_coefficient, longest_pause)

    async def _attempt(self, work: Work, began: float, seconds: float | None) -> Any:
        arguments = work.arguments
        match work.action.kind:
            case "fail":
                raise perdure.ApplicationError(arguments["message"], type=arguments["type"])
            case "job":
                job = JobAttempt(work.step)
                self._waiting_for(work, "Job", f"Waiting for the Job {job.name}")
                return await job.run(arguments["template"], arguments["keep_seconds"], seconds)
            case "sleep":
                try:
                    ends = wake_time(arguments["until"], began)
                except ValueError as error:
                    raise perdure.ApplicationError(str(error), type="InvalidDuration", non_retryable=True) from None
                what, waiting = f"the end of a sleep ({arguments['until']})", perdure.sleep(ends - _now(), work.step)
            case "waitForSignal":
                what, waiting = f"the signal {arguments['name']}", perdure.Signal[Any](arguments["name"]).receive()
            case "signal":
                # Declared as None, a signal is sent with no argument.
                signal = (perdure.Signal[Any] if arguments["args"] else perdure.Signal[None])(arguments["name"])
                what = f"the delivery of a signal to {arguments['workflow_id']}"
                payload = next(iter(arguments["args"]), None)
                waiting = signal.send(arguments["workflow_id"], payload, namespace=arguments["namespace"] or "")
            case _:
                id = arguments["workflow_id"] or f"{perdure.info().workflow_id}-{work.step}{work.suffix}"
                what, waiting = f"the child workflow {id}", self._child(id, work)
        self._waiting_for(work, _WAITS_FOR[work.action.kind], f"Waiting for {what}")
        try:
            return await within(seconds, waiting)
        except perdure.TimedOut:
            raise perdure.TimedOut(f"Timed out waiting for {what}") from None

    async def _child(self, id: str, work: Work) -> Any:
        if len(id.encode()) > limits.NAME_BYTES:
            raise perdure.ApplicationError("The child's id is too long; set workflowId.", type="InvalidName")
        name, task_queue, header = work.arguments["name"], work.arguments["task_queue"], None
        if child := work.arguments["definition"]:
            name, task_queue = child, task_queue or self._definition.children[child].task_queue
            header = {names.DEFINITION_HEADER: self._definition.header_for(child)}
        workflow = perdure.workflow_named(
            name, id=id, task_queue=task_queue, namespace=work.arguments["namespace"], header=header, summary=work.step
        )
        return await workflow(*work.arguments["args"])

    def _waiting_for(self, work: Work, kind: WaitingFor, message: str) -> None:
        self._reporter.waiting_for[work.step] = Wait(kind, message)
        self._reporter.changed()


@functools.lru_cache(4096)
def _activity(
    step: str, action: Action, name: str, task_queue: str | None, namespace: str | None
) -> perdure.Activity[..., Any]:
    unsafe_to_repeat = action.kind == "http" and action.arguments["method"] in ("POST", "PATCH")
    return perdure.activity_named(
        name,
        task_queue=task_queue,
        namespace=namespace,
        timeout=action.attempt_seconds,
        total_timeout=action.total_seconds,
        retry=(action.retry or (_ONE_ATTEMPT if unsafe_to_repeat else _THREE_ATTEMPTS)).to_proto(),
        # A compensation must not overtake what it undoes.
        cancellation="wait",
        summary=step,
    )


def _may_retry(failure: perdure.Failure, retry: RetryPolicy) -> bool:
    cause = failure.cause if isinstance(failure, perdure.ActivityError | perdure.ChildError) else failure
    if isinstance(cause, perdure.Cancelled | perdure.Terminated) or explain(failure)[1] in retry.non_retryable_errors:
        return False
    # A failed Job is final for the activity that waited for it, but another Job may do better.
    return not isinstance(cause, perdure.ApplicationError) or not cause.non_retryable or cause.type == jobs.FAILED


def _now() -> float:
    return perdure.now().timestamp()
