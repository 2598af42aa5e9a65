"""Finds the step that `rerun` begins at."""

import perdure
from perdure_cli.exits import Exit, Stop
from perdure_protocol.proto.worker_pb2 import RunStatus
from perdure_protocol.viewing.timeline import Span, Timeline, last_failed_step

_STEPS_NAMED = 20


async def rerun_point(client: perdure.Client, run: RunStatus, event_id: int | None, name: str | None) -> Span:
    timeline = Timeline()
    await timeline.catch_up(client.connection, client.namespace, run)
    steps = [span for span in timeline.spans(run) if span.can_rerun]
    if event_id:
        found, problem = [it for it in steps if it.event_id == event_id], f"Event {event_id} begins no step."
    elif name:
        found = [it for it in steps if it.summary == name] or [it for it in steps if it.name == name]
        problem = f"The run has taken no step named {name}."
    else:
        found, problem = [*filter(None, [last_failed_step(steps)])], "No step failed: give --from-step or --from-event."
    if not found:
        known = ", ".join(f"{it.event_id} ({it.summary or it.name})" for it in steps[:_STEPS_NAMED]) or "none"
        raise Stop(Exit.BAD_INPUT, f"{problem} Its activities, timers and children begin at these events: {known}.")
    return found[0]
