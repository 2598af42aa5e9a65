"""Finds the step that `rerun` begins at when it is given none."""

import perdure
from perdure_cli.exit_codes import CommandExit, ExitCode
from perdure_model.presentation.timeline import Span, Timeline, last_failed_step
from perdure_protocol.calls.admin import steps_hint
from perdure_protocol.proto.worker_pb2 import RunStatus


async def failed_step(client: perdure.Client, run: RunStatus) -> Span:
    timeline = Timeline()
    await timeline.catch_up(client.connection, client.namespace, run)
    steps = [span for span in timeline.spans(run) if span.can_rerun]
    if failed := last_failed_step(steps):
        return failed
    hint = steps_hint([(step.event_id, step.summary or step.name) for step in steps])
    raise CommandExit(ExitCode.BAD_INPUT, f"No step failed: give --from-step or --from-event. {hint}")
