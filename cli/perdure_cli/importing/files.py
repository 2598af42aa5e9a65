"""Exported JSON histories as the source of an import. Nothing can be stopped there, so the user vouches for that."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from pathlib import Path

from temporalio.api.enums.v1 import EventType
from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status
from temporalio.api.history.v1 import History, HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse

from perdure.replayer import parse_history
from perdure_cli.exit_codes import CommandExit, ExitCode
from perdure_cli.importing.source import Run, Source
from perdure_controller.machine import imports, views
from perdure_protocol.conversions import convert, nanos
from perdure_protocol.errors import CallError
from perdure_protocol.proto.imports_pb2 import SourceRun


class FileSource(Source):
    """Keeps only each file's description in memory."""

    def __init__(self, namespace: str, files: Iterable[Path]) -> None:
        self.namespace, self.namespace_id = namespace, ""
        self._files: dict[str, Path] = {}
        # By workflow id, and then by run id.
        self._runs: dict[str, dict[str, Run]] = {}
        self._stopped: set[str] = set()
        for file in files:
            run = _describe(file)
            if run.run_id in self._files:
                raise CommandExit(ExitCode.BAD_INPUT, f"{file} and {self._files[run.run_id]} are of the same run.")
            self._files[run.run_id] = file
            self._runs.setdefault(run.workflow_id, {})[run.run_id] = run

    async def runs(self, *, closed: bool) -> AsyncIterator[WorkflowExecutionInfo]:
        for runs in self._runs.values():
            for run in runs.values():
                if run.is_open != closed and run.run_id not in self._stopped:
                    yield run.info

    async def describe(self, workflow_id: str, run_id: str = "") -> Run | None:
        runs = self._runs.get(workflow_id, {})
        if run_id:
            return runs.get(run_id)
        return max(runs.values(), key=lambda run: nanos(run.info.start_time), default=None)

    async def events(self, run: Run) -> AsyncGenerator[HistoryEvent, None]:
        for event in _read(self._files[run.run_id]).events:
            yield event

    async def close_event(self, run: Run) -> HistoryEvent:
        if run.run_id not in self._stopped:
            return _read(self._files[run.run_id]).events[-1]
        event = HistoryEvent(event_type=EventType.EVENT_TYPE_WORKFLOW_EXECUTION_TERMINATED)
        event.workflow_execution_terminated_event_attributes.reason = self.stop_reason
        return event

    async def stop(self, run: Run) -> bool:
        """From here on the run is shown as a server would show it."""
        stopped = Run(convert(run.description, DescribeWorkflowExecutionResponse))
        stopped.info.status = Status.WORKFLOW_EXECUTION_STATUS_TERMINATED
        stopped.info.history_length += 1
        self._runs[run.workflow_id][run.run_id] = stopped
        self._stopped.add(run.run_id)
        return True

    async def is_polled(self, task_queue: str) -> bool:
        return False


def _read(file: Path) -> History:
    try:
        return parse_history(file.read_bytes())
    except (ValueError, OSError) as error:
        raise CommandExit(ExitCode.BAD_INPUT, f"{file}: {error}") from None


def _describe(file: Path) -> Run:
    """Runs the events through the engine's own state machine."""
    events = _read(file).events
    options = events[0].workflow_execution_started_event_attributes
    if not options.workflow_id:
        raise CommandExit(ExitCode.BAD_INPUT, f"{file}: The server that wrote it left out the workflow's id.")
    run_id, started_at = options.original_execution_run_id, nanos(events[0].event_time)
    for event in events:
        if reset_run_id := event.workflow_task_failed_event_attributes.new_run_id:
            run_id, started_at = reset_run_id, nanos(event.event_time)
    try:
        run = imports.stage("", options.workflow_id, run_id, SourceRun(started_at=started_at), started_at)
        imports.check_sequence(run, events, may_close=True)
        imports.extend(run, events)
    except CallError as error:
        raise CommandExit(ExitCode.BAD_INPUT, f"{file}: {error.message}") from None
    described = Run(views.describe(run))
    described.info.history_size_bytes = sum(event.ByteSize() for event in events)
    return described
