"""Runs a group from beginning to end: its steps, then compensation if they did not succeed, then `finally`.

The definition is the outermost group, and a template is a group of one step.
"""

import asyncio
import contextlib
import functools
from collections.abc import Coroutine, Iterator
from dataclasses import replace
from typing import Any

from perdure import context
from perdure.activities import activity_named
from perdure.definitions.action_runner import ActionRunner
from perdure.definitions.cancel_scope import is_cancelled, raise_if_cancelled
from perdure.definitions.compensation import Compensator
from perdure.definitions.errors import RECURSION_LIMIT, TOO_MANY_GROUPS, GroupFailed, StepFailed, explain
from perdure.definitions.items import ItemRunner, in_iteration
from perdure.definitions.loading import Definition
from perdure.definitions.progress import GroupProgress, pending_steps
from perdure.definitions.run_state import Frame, Item, RunState
from perdure.definitions.steps import StepRunner, first_failure
from perdure.failures import ActivityError, ApplicationError
from perdure.options import RetryPolicy
from perdure_model.definition.compiled import Group
from perdure_model.definition.expression.nodes import Scope
from perdure_model.definition.input_schema import BadInput

MAX_TEMPLATE_DEPTH = 100
MAX_OPEN_GROUPS = 5000

_DEFERRED_SECONDS = 300


class GroupRunner:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._actions = ActionRunner(run)
        self._items = ItemRunner(run, self._actions, self._run_group)
        self.steps = StepRunner(run, self._actions, self._items.run)

    def close(self) -> None:
        """The runners refer to each other, and would keep the run in memory until a garbage collection."""
        del self._items, self.steps

    def cleanup_stages(self, frame: Frame) -> Iterator[Coroutine[Any, Any, None]]:
        """What is left to do once the group has an outcome. No cancellation may interrupt these."""
        progress, frame = frame.progress, replace(frame, around=frame.around.for_cleanup())
        if progress.outcome != "Succeeded":
            if frame.open_groups():
                yield self._close_unresumed(frame)
            if progress.to_undo:
                yield self._compensator(frame).undo_all()
        if frame.group.final_steps:
            yield self._run_finally(frame)
        if progress.deferred:
            yield self._run_deferred(frame)

    async def _run_group(self, item: Item) -> Any:
        frame = self._enter(item)
        progress, cause = frame.progress, None
        if not progress.outcome:
            try:
                progress.output = await self.steps.run_main(frame)
                progress.outcome = "Succeeded"
            except asyncio.CancelledError:
                progress.outcome = "TimedOut" if self._run.lineage.has_passed(frame.around.deadline) else "Cancelled"
            except StepFailed as failed:
                progress.outcome, progress.failure, cause = "Failed", failed.error, failed.innermost_cause
        if frame.needs_cleanup():
            await self._uninterrupted(self._clean_up(frame))
        self._leave(item, frame)
        raise_if_cancelled()
        if failure := progress.failure or first_failure(frame, frame.group.final_steps):
            step = frame.group.by_name.get(failure["step"] or "")
            raise GroupFailed(failure, frame.path_of(step) if step else frame.path) from cause
        return progress.output

    def _enter(self, item: Item) -> Frame:
        """Begins the item's group, or resumes it."""
        run, around, definition = self._run.progress, item.around, item.frame.definition
        if group := item.step.group:
            outer = item.variables["steps"]
            variables = {**item.variables, "steps": {name: outer[name] for name in group.outer_reads}}
        else:
            definition, group, variables = self._template_of(item)
            around = around._replace(template_depth=around.template_depth + 1, row=item.row)
        if "group" not in item.progress:
            if len(run.groups) >= MAX_OPEN_GROUPS:
                message = f"A run may have {MAX_OPEN_GROUPS} groups and templates under way at once."
                raise ApplicationError(message, type=TOO_MANY_GROUPS, non_retryable=True)
            run.groups_begun += 1
            item.progress["group"] = str(run.groups_begun)
            run.groups[item.progress["group"]] = GroupProgress(steps=pending_steps(group.by_name))
        progress = run.groups[item.progress["group"]]
        variables["steps"] |= progress.steps
        deferred = item.frame.deferred if group.wraps else progress.deferred
        return Frame(definition, group, progress, variables, around, deferred, item.path)

    def _template_of(self, item: Item) -> tuple[Definition, Group, Scope]:
        action, definition = item.step.action, item.frame.definition
        call = self._run.evaluator.payload(action.node, item.variables, action.cost)
        if item.around.template_depth >= MAX_TEMPLATE_DEPTH:
            message = f"Templates may use each other {MAX_TEMPLATE_DEPTH} deep, and {call['template']} would be deeper."
            raise ApplicationError(message, type=RECURSION_LIMIT, non_retryable=True)
        if call["definition"]:
            definition = self._run.definition.library(call["definition"])
        template = definition.plan.templates[call["template"]]
        try:
            input = self._run.evaluator.template_input(template.input_schema, call["input"], definition.plan.revision)
        except BadInput as error:
            message = f"The input does not suit the template {call['template']}: {error}"
            raise ApplicationError(message, type="InvalidInput", non_retryable=True) from None
        inherited = {name: item.variables[name] for name in ("run", "configMaps")}
        return definition, template.group, {**inherited, "input": input, "steps": {}}

    def _leave(self, item: Item, frame: Frame) -> None:
        del self._run.progress.groups[item.progress.pop("group")]
        self._run.progress.weight_in_all -= frame.progress.weight
        # The steps in `finally` are never compensated.
        if frame.progress.to_undo and not item.step.is_final:
            item.frame.progress.to_undo += [(item.step.name, undo) for undo in self._compensator(frame).evaluated()]
            item.progress["has_compensations"] = True

    async def _uninterrupted(self, cleanup: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(cleanup)
        if not is_cancelled():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.done():
            with self._run.throttle.stopping():
                await asyncio.wait([task])
        task.result()

    async def _clean_up(self, frame: Frame) -> None:
        for stage in self.cleanup_stages(frame):
            await stage

    async def _close_unresumed(self, frame: Frame) -> None:
        """Cleans up the groups that the last run of the chain left open, if this one stopped before entering them."""
        items_of = functools.cache(lambda step: self._run.evaluator.items(step, frame.variables))
        for step, index in frame.open_groups():
            item = in_iteration(frame.item(step, index, frame.variables_of(step, items_of(step), index), frame.around))
            inner = self._enter(item)
            inner.progress.outcome = inner.progress.outcome or "Cancelled"
            await self._uninterrupted(self._clean_up(inner))
            self._leave(item, inner)
            frame.progress.steps[step.name]["state"] = "Cancelled"

    def _compensator(self, frame: Frame) -> Compensator:
        return Compensator(self._run, frame, self._actions, self._items.run)

    async def _run_finally(self, frame: Frame) -> None:
        """Each step runs, even after another has failed."""
        ending = {"outcome": frame.progress.outcome, "failure": frame.progress.failure}
        variables = {"group": ending} if frame.path else {"run": frame.variables["run"] | ending}
        frame = replace(frame, variables=frame.variables | variables)
        await self.steps.run_all(frame, frame.group.final_steps)

    async def _run_deferred(self, frame: Frame) -> None:
        deferred, throttle = frame.progress.deferred, self._run.throttle
        while deferred:
            await throttle.acquire(frame.around.pinned)
            name, args = deferred[-1]
            activity = activity_named(name, total_timeout=_DEFERRED_SECONDS, retry=RetryPolicy(max_interval=30))
            try:
                with throttle.one_pending():
                    await activity(*args)
            except ActivityError as error:
                context.logger.warning("The cleanup %s failed: %s", name, explain(error)[0])
            deferred.pop()
