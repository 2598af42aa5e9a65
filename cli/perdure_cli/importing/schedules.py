"""Moves schedules. Each is paused on the source before the runs move, and created on Perdure after them.

The note of the pause records the first time that the source has not acted on, so that Perdure catches up from there
however often the import is killed.
"""

import contextlib
import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from temporalio.api.enums.v1 import ScheduleOverlapPolicy
from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status
from temporalio.api.schedule.v1 import SchedulePatch
from temporalio.api.workflowservice import v1 as api

from perdure.client.connection import NamespaceConnection
from perdure_cli.importing.concurrency import for_each
from perdure_cli.importing.copier import REFUSALS
from perdure_cli.importing.obstacles import CannotMove
from perdure_cli.importing.report import Left, Report
from perdure_cli.importing.runs import RunImport
from perdure_cli.importing.source import Stop
from perdure_cli.importing.temporal import IDENTITY, TemporalSource
from perdure_controller.schedules.actions import RECENT_ACTIONS
from perdure_protocol.calls import schedules
from perdure_protocol.conversions import convert, nanos
from perdure_protocol.errors import NotFound
from perdure_protocol.proto.imports_pb2 import ImportScheduleRequest
from perdure_protocol.util.backoff import Backoff

Described = api.DescribeScheduleResponse

_MOVING = re.compile(
    r"Moving to Perdure \(namespace id (?P<target>\S+), next action (?P<next>\d+)\)\. ?(?P<note>.*)", re.S
)
_MOVED = "Moved to Perdure."
# Temporal's limit is 1,000 bytes.
_KEPT_NOTE_BYTES = 850
_AT_ONCE = 8
_PAUSE_CHECKS = 20


class ScheduleImport:
    def __init__(self, source: TemporalSource, target: NamespaceConnection, runs: RunImport, report: Report) -> None:
        self._source = source
        self._target = target
        self._runs = runs
        self._report = report
        # Those that `prepare` found ready.
        self._ready: set[str] = set()

    async def hold_back_their_runs(self) -> None:
        """For an import that moves no schedule."""

        async def note(id: str, described: Described) -> None:
            self._stays(id, described)

        await self._for_each(note)

    async def plan(self, show: Callable[[str], None]) -> None:
        async def plan(id: str, described: Described) -> None:
            if await self._check(id, described):
                self._report.schedules += 1
                show(id)

        await self._for_each(plan)

    async def prepare(self) -> None:
        async def pause(id: str, described: Described) -> None:
            if not await self._check(id, described):
                return
            if not described.schedule.state.paused:
                await self._pause(id, described)
            self._ready.add(id)

        await self._for_each(pause)

    async def finish(self) -> None:
        async def create(id: str, described: Described) -> None:
            if id not in self._ready:
                return
            if not described.schedule.state.paused:
                raise CannotMove("It was resumed on the source during the import.")
            request = await self._request(id, described)
            moving = _MOVING.fullmatch(described.schedule.state.notes)
            await self._add_running(request, described, must_have_moved=bool(moving))
            await self._create(request)
            if moving:
                await self._patch(id, SchedulePatch(pause=f"{_MOVED} {moving['note']}".strip()))
            self._report.schedules += 1

        await self._for_each(create)

    async def resume(self) -> None:
        """Gives back to the source the schedules that the import has paused and not yet created."""

        async def resume(id: str, described: Described) -> None:
            moving = _MOVING.fullmatch(described.schedule.state.notes)
            if moving and moving["target"] == self._source.target_id and not await self._is_on_target(id):
                await self._patch(id, SchedulePatch(unpause=moving["note"] or "The move to Perdure was given up."))
                self._report.schedules += 1

        await self._for_each(resume)

    async def _check(self, id: str, described: Described) -> bool:
        """False if it has moved already. Raises CannotMove."""
        state = described.schedule.state
        if state.paused and state.notes.startswith(_MOVED):
            return False
        if moving := _MOVING.fullmatch(state.notes):
            if moving["target"] != self._source.target_id:
                raise CannotMove("Another import is moving it to another namespace or engine.")
            return True
        if described.info.buffer_size:
            raise CannotMove(f"It has {described.info.buffer_size} actions waiting, which would be lost.")
        request = await self._request(id, described)
        request.dry_run = True
        # In a dry run, the namespace and its search attributes are not there yet.
        request.ClearField("search_attributes")
        request.schedule.action.start_workflow.ClearField("search_attributes")
        with contextlib.suppress(NotFound):
            await self._create(request)
        if state.paused:
            return not await self._is_on_target(id)
        for execution in described.info.running_workflows if _counts_overlaps(described) else ():
            run = await self._source.last_of_chain(execution.workflow_id, execution.run_id)
            try:
                if run and run.is_open:
                    await self._runs.check_family(run)
            except CannotMove as obstacle:
                raise CannotMove(f"Its run {obstacle.workflow_id} cannot move: {obstacle}") from None
        return True

    async def _pause(self, id: str, described: Described) -> None:
        upcoming = described.info.future_action_times
        note = described.schedule.state.notes.encode()[:_KEPT_NOTE_BYTES].decode(errors="ignore")
        mark = f"namespace id {self._source.target_id}, next action {nanos(upcoming[0]) if upcoming else 0}"
        await self._patch(id, SchedulePatch(pause=f"Moving to Perdure ({mark}). {note}".strip()))
        # Temporal answers a patch before it has applied it.
        backoff = Backoff(0.05, 2)
        for _ in range(_PAUSE_CHECKS):
            if (paused := await self._describe(id)) is None or paused.schedule.state.paused:
                return
            await backoff.sleep()
        raise CannotMove("The source has not applied its pause. Run the import again.")

    async def _request(self, id: str, described: Described) -> ImportScheduleRequest:
        request = convert(described, ImportScheduleRequest, namespace=self._target.namespace, schedule_id=id)
        request.request_id = f"import:{self._source.namespace_id}:{nanos(described.info.create_time)}"
        request.info.ClearField("running_workflows")
        del request.info.recent_actions[:-RECENT_ACTIONS]
        if moving := _MOVING.fullmatch(described.schedule.state.notes):
            request.schedule.state.paused, request.schedule.state.notes = False, moving["note"]
            request.handled_until = _handled_until(described, int(moving["next"]))
        await self._add_last_outcome(request, described)
        return request

    async def _add_last_outcome(self, request: ImportScheduleRequest, described: Described) -> None:
        """The schedule passes its last result, and any failure since, to its next run."""
        for action in reversed(described.info.recent_actions) if _counts_overlaps(described) else ():
            started = action.start_workflow_result
            run = await self._source.last_of_chain(started.workflow_id, started.run_id)
            if run and run.info.status == Status.WORKFLOW_EXECUTION_STATUS_COMPLETED:
                close = await self._source.close_event(run)
                request.last_result.CopyFrom(close.workflow_execution_completed_event_attributes.result)
                return
            is_failed = run and run.info.status == Status.WORKFLOW_EXECUTION_STATUS_FAILED
            if run and is_failed and not request.HasField("last_failure"):
                close = await self._source.close_event(run)
                request.last_failure.CopyFrom(close.workflow_execution_failed_event_attributes.failure)

    async def _add_running(self, request: ImportScheduleRequest, described: Described, must_have_moved: bool) -> None:
        """The source has stopped listing the runs that the import terminated, so its recent actions are searched."""
        for action in request.info.recent_actions:
            started = action.start_workflow_result
            run = await self._source.last_of_chain(started.workflow_id, started.run_id)
            if run and await self._source.stop_of(run) == Stop.OURS:
                action.start_workflow_status = Status.WORKFLOW_EXECUTION_STATUS_RUNNING
                request.info.running_workflows.append(started)
            elif run and run.is_open and must_have_moved and _counts_overlaps(described):
                raise CannotMove(f"It is paused on the source until its run {run.workflow_id} has moved or ended.")

    async def _create(self, request: ImportScheduleRequest) -> None:
        try:
            await self._target.call(schedules.IMPORT_SCHEDULE, request)
        except REFUSALS as refusal:
            raise CannotMove(refusal.message) from None

    async def _is_on_target(self, id: str) -> bool:
        with contextlib.suppress(NotFound):
            request = api.DescribeScheduleRequest(namespace=self._target.namespace, schedule_id=id)
            await self._target.call(schedules.DESCRIBE_SCHEDULE, request)
            return True
        return False

    def _stays(self, id: str, described: Described) -> None:
        if not described.schedule.state.paused and _counts_overlaps(described):
            self._runs.families.staying_schedules.add(id)

    async def _for_each(self, act: Callable[[str, Described], Awaitable[None]]) -> None:
        async def look_up(id: str) -> None:
            if described := await self._describe(id):
                with self._leaving(id, described):
                    await act(id, described)

        await for_each(self._ids(), look_up, _AT_ONCE)

    @contextlib.contextmanager
    def _leaving(self, id: str, described: Described) -> Iterator[None]:
        try:
            yield
        except CannotMove as obstacle:
            self._report.left_schedules.append(Left("schedule", id, str(obstacle)))
            self._stays(id, described)

    async def _ids(self) -> AsyncIterator[str]:
        async for page in self._source.pages(self._source.service.list_schedules, api.ListSchedulesRequest()):
            for entry in page.schedules:
                yield entry.schedule_id

    async def _describe(self, id: str) -> Described | None:
        request = api.DescribeScheduleRequest(schedule_id=id)
        return await self._source.find(self._source.service.describe_schedule, request)

    async def _patch(self, id: str, patch: SchedulePatch) -> None:
        request = api.PatchScheduleRequest(schedule_id=id, patch=patch, identity=IDENTITY, request_id=str(uuid.uuid4()))
        await self._source.call(self._source.service.patch_schedule, request)


def _counts_overlaps(described: Described) -> bool:
    return described.schedule.policies.overlap_policy != ScheduleOverlapPolicy.SCHEDULE_OVERLAP_POLICY_ALLOW_ALL


def _handled_until(described: Described, next_action: int) -> int:
    """The source may have taken that action, and more, before the pause reached it. Its times include the jitter."""
    if not next_action:
        return 0
    # A backfill can run a time that has yet to come.
    taken = [
        nanos(action.schedule_time)
        for action in described.info.recent_actions
        if nanos(action.schedule_time) <= nanos(action.actual_time)
    ]
    return max([next_action - nanos(described.schedule.spec.jitter) - 1, *taken])
