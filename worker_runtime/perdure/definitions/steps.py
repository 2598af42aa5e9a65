"""Runs a definition's steps in dependency order, item by item, and their compensations in reverse."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import pydantic_core

from perdure import context
from perdure.definitions.action_runner import ActionRunner, Work, explain, is_resumable
from perdure.definitions.cancel_scope import CancelScope
from perdure.definitions.lineage import Lineage
from perdure.definitions.loading import Definition
from perdure.definitions.progress import Cursor, Error, Progress
from perdure.definitions.report import ProgressReporter
from perdure.definitions.run_limits import StepThrottle
from perdure.failures import ApplicationError, Failure
from perdure.payloads import PayloadError
from perdure_model.definition.actions import CompiledAction
from perdure_model.definition.child_ids import COMPENSATION_SUFFIX
from perdure_model.definition.expression.meter import CostMeter, ExpressionError
from perdure_model.definition.expression.nodes import Scope
from perdure_model.definition.expression.values import kind_of
from perdure_model.definition.plan import CompiledStep
from perdure_model.definition.template import render
from perdure_protocol import limits

STEP_ERRORS = (Failure, ExpressionError, PayloadError)

# A value that cost no more to render fits in a payload, since one cost unit is at most 100 bytes of JSON.
_MAX_UNMEASURED_COST = 10_000
_MAX_MESSAGE_LENGTH = 4000


class StepFailed(Exception):
    def __init__(self, error: Error) -> None:
        self.error = error


class StepRunner:
    def __init__(
        self, definition: Definition, progress: Progress, lineage: Lineage, reporter: ProgressReporter
    ) -> None:
        self._definition = definition
        self._progress = progress
        self._reporter = reporter
        self._lineage = lineage
        self._throttle = StepThrottle(lineage)
        self._action_runner = ActionRunner(definition, lineage, reporter)
        self._info = context.info()
        self._cancel_scope = CancelScope()
        run = progress.run | {
            name: datetime.fromisoformat(progress.run[name]) for name in ("startTime", "scheduledTime")
        }
        self._scope: Scope = {"input": progress.input, "steps": progress.steps, "run": run}

    async def run_main(self) -> Any:
        """Returns the definition's output. Raises StepFailed once the other steps have stopped."""
        await self._run_all(self._definition.plan.steps)
        try:
            return self._payload(self._definition.plan.output, self._scope)
        except STEP_ERRORS as error:
            raise StepFailed(_error(error, None)) from None

    async def compensate(self) -> None:
        to_undo, items = self._progress.to_undo, {}
        left = Counter(name for name, _ in to_undo)
        while to_undo:
            await self._throttle.acquire()
            name, index = to_undo[-1]
            step, result = self._definition.steps[name], self._progress.steps[name]
            if name not in items:
                items[name] = self._items(step, self._scope)
            # A failed step keeps the state Failed.
            shown = not result["error"]
            if shown:
                result["state"] = "Compensating"
            self._reporter.waiting_for.pop(name, None)
            self._reporter.changed()
            undone = await self._undo(step, index, _with_item(self._scope, step, items[name], index))
            to_undo.pop()
            left[name] -= 1
            if not undone:
                message = "A compensation failed, and was skipped."
                result["state"] = "Failed"
                result["error"] = result["error"] or Error(message=message, type="NotCompensated", step=name)
            elif shown and not left[name]:
                result["state"] = "Compensated"

    async def run_final(self) -> None:
        """Runs the `finally` steps. Each one runs, even after another has failed."""
        progress = self._progress
        ending = {"outcome": progress.outcome, "failure": progress.failure}
        self._scope = self._scope | {"run": self._scope["run"] | ending}
        self._cancel_scope = CancelScope()
        await self._run_all(self._definition.plan.final_steps)

    async def _run_all(self, steps: list[CompiledStep]) -> None:
        results, tasks = self._progress.steps, self._cancel_scope
        unmet = {step.name: len(step.after) for step in steps}

        async def run_from(step: CompiledStep | None) -> None:
            # A chain of steps stays in one task.
            while step:
                if results[step.name]["state"] in ("Pending", "Running"):
                    await self._run_step(step)
                ready = []
                for follower in self._definition.followers[step.name]:
                    unmet[follower] -= 1
                    if not unmet[follower]:
                        ready.append(self._definition.steps[follower])
                for other in ready[1:]:
                    tasks.spawn(run_from(other))
                step = ready[0] if ready else None

        for step in steps:
            if not step.after:
                tasks.spawn(run_from(step))
        await tasks.join()

    async def _run_step(self, step: CompiledStep) -> None:
        await self._wait_to_start()
        result = self._progress.steps[step.name]
        result["state"] = "Running"
        self._reporter.changed()
        try:
            if step.when is not None and not step.when_reads_item and not self._evaluate_when(step, self._scope):
                result["state"] = "Skipped"
                return
            await self._run_items(step, self._items(step, self._scope))
        except STEP_ERRORS as error:
            self._note_failure(step, None, error)
        except asyncio.CancelledError:
            result["state"] = "Cancelled"
            raise
        finally:
            if result["error"] and (result["state"] == "Running" or not step.continue_on_error):
                result["state"] = "Failed"
            self._reporter.changed()
        if not result["error"]:
            result["state"] = "Succeeded"

    async def _run_items(self, step: CompiledStep, items: list[Any]) -> None:
        cursors = self._progress.cursors
        if step.name not in cursors:
            cursors[step.name] = Cursor(count=len(items), next=0, open={})
            if step.items is not None and step.name in self._definition.plan.outputs_read:
                self._progress.steps[step.name]["output"] = [None] * len(items)
        cursor = cursors[step.name]
        indexes = itertools.chain([int(index) for index in cursor["open"]], range(cursor["next"], len(items)))
        if step.items is None:
            await self._run_item(step, items, 0)
            return
        tasks = CancelScope()
        for _ in range(min(step.parallelism, len(items))):
            tasks.spawn(self._run_lane(step, items, indexes))
        await tasks.join()

    async def _run_lane(self, step: CompiledStep, items: list[Any], indexes: Iterator[int]) -> None:
        while True:
            await self._wait_to_start()
            if (index := next(indexes, None)) is None:
                return
            await self._run_item(step, items, index)
            self._reporter.changed()

    async def _run_item(self, step: CompiledStep, items: list[Any], index: int) -> None:
        progress, scope = self._progress, _with_item(self._scope, step, items, index)
        cursor, key = progress.cursors[step.name], str(index)
        resumed = key in cursor["open"]
        cursor["next"] = max(cursor["next"], index + 1)
        began = cursor["open"].setdefault(key, self._lineage.now())
        try:
            if not step.when_reads_item or self._evaluate_when(step, scope):
                work = self._work(step, index, step.action, scope, began)
                if step.compensation and not resumed:
                    progress.to_undo.append((step.name, index))
                self._store_output(step, index, await self._perform(work))
        except STEP_ERRORS as error:
            self._note_failure(step, index, error)
        del cursor["open"][key]

    async def _undo(self, step: CompiledStep, index: int, scope: Scope) -> bool:
        assert step.compensation
        label = step.name if step.items is None else f"{step.name}, item {index},"
        while True:
            try:
                await self._perform(self._work(step, index, step.compensation, scope, self._lineage.now()))
                return True
            except STEP_ERRORS as error:
                problem = f"The compensation of step {label} failed: {explain(error)[0]}"
            if not await self._reporter.should_retry(problem):
                return False

    async def _wait_to_start(self) -> None:
        await self._throttle.acquire()
        if not self._progress.outcome and (self._cancel_scope.stopping or self._info.cancel_requested):
            # Blocks until the pending cancellation arrives. A step started now would be compensated without having run.
            await asyncio.get_running_loop().create_future()

    async def _perform(self, work: Work) -> Any:
        pending = 0 if is_resumable(work.action) else 1
        self._throttle.pending += pending
        try:
            return await self._action_runner.perform(work)
        finally:
            self._throttle.pending -= pending

    def _work(self, step: CompiledStep, index: int, action: CompiledAction, scope: Scope, began: float) -> Work:
        suffix = ("" if step.items is None else f"-{index}") + ("" if action is step.action else COMPENSATION_SUFFIX)
        self._throttle.spend(action.cost)
        timeout = self._definition.plan.timeout_seconds
        # The definition's timeout does not cover compensations and finally.
        deadline = None if timeout is None or self._progress.outcome else self._progress.began + timeout
        return Work(step.name, suffix, action, self._payload(action.arguments, scope), began, deadline)

    def _store_output(self, step: CompiledStep, index: int, output: Any) -> None:
        if step.name not in self._definition.plan.outputs_read:
            return
        if step.items is None:
            self._progress.steps[step.name]["output"] = output
        else:
            self._progress.steps[step.name]["output"][index] = output

    def _note_failure(self, step: CompiledStep, index: int | None, cause: Exception) -> None:
        result = self._progress.steps[step.name]
        error = _error(cause, step.name, "" if step.items is None or index is None else f"item {index}: ")
        result["error"] = result["error"] or error
        if not step.continue_on_error and not self._progress.outcome:
            self._cancel_scope.stop()
            raise StepFailed(error) from cause

    def _evaluate_when(self, step: CompiledStep, scope: Scope) -> bool:
        value = self._render(step.when, scope, CostMeter())
        if not isinstance(value, bool):
            raise ExpressionError(f"{step.when.path}: gave {kind_of(value)}, not true or false")
        return value

    def _items(self, step: CompiledStep, scope: Scope) -> list[Any]:
        """The step's forEach items. They depend only on finished steps, so they are recomputed and never stored."""
        items = [None] if step.items is None else self._render(step.items, scope, CostMeter())
        if not isinstance(items, list):
            raise ExpressionError(f"{step.items.path}: gave {kind_of(items)}, not a list")
        return items

    def _payload(self, template: Any, scope: Scope) -> Any:
        """Fails the step if the value is too large, so the run can compensate. The engine would stall it."""
        meter = CostMeter()
        value = self._render(template, scope, meter)
        if (
            meter.spent > _MAX_UNMEASURED_COST
            and (size := len(pydantic_core.to_json(value))) > limits.PAYLOAD_BYTES - 1024
        ):
            message = f"The value has {size} bytes, and a payload may have {limits.PAYLOAD_BYTES // limits.MIB} MiB."
            raise ApplicationError(message, type="PayloadTooLarge")
        return value

    def _render(self, template: Any, scope: Scope, meter: CostMeter) -> Any:
        try:
            return render(template, scope, meter)
        finally:
            self._throttle.spend(meter.spent)


def _with_item(scope: Scope, step: CompiledStep, items: list[Any], index: int) -> Scope:
    return scope if step.items is None else {**scope, "item": items[index], "index": index}


def _error(cause: Exception, step: str | None, prefix: str = "") -> Error:
    message, kind = explain(cause)
    return Error(message=prefix + message[:_MAX_MESSAGE_LENGTH], type=kind[:200], step=step)
