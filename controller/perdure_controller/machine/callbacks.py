"""The completion callbacks that a run holds, and when each is due.

A callback waits for the workflow or for one of its updates. The event that ends either puts it in the outbox.
"""

from collections.abc import Iterable

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from temporalio.api.common.v1 import Callback
from temporalio.api.enums.v1 import EventType, RetryState
from temporalio.api.history.v1 import HistoryEvent

from perdure_controller.machine.state import Run, callback_key, callback_number
from perdure_protocol.callback_tokens import check_callbacks, token_of

# In place of an update id, for the callbacks that wait for the workflow itself.
WORKFLOW = ""


def attach(run: Run, update_id: str, callbacks: Iterable[Callback]) -> None:
    if new := missing(run, update_id, callbacks):
        run.callbacks.setdefault(update_id, []).extend(new)


def missing(run: Run, update_id: str, callbacks: Iterable[Callback]) -> list[Callback]:
    """Leaves out callbacks with no token, which a history from another server may hold."""
    held = run.callbacks.get(update_id, [])
    return [callback for callback in callbacks if callback not in held and token_of(callback)]


def fields_of(event: HistoryEvent) -> list[RepeatedCompositeFieldContainer[Callback]]:
    """Each field of the event that can hold completion callbacks."""
    match event.event_type:
        case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED:
            return [event.workflow_execution_started_event_attributes.completion_callbacks]
        case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_OPTIONS_UPDATED:
            options = event.workflow_execution_options_updated_event_attributes
            of_updates = [each.attached_completion_callbacks for each in options.workflow_update_options]
            return [options.attached_completion_callbacks, *of_updates]
        case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_ADMITTED:
            return [event.workflow_execution_update_admitted_event_attributes.request.completion_callbacks]
        case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_ACCEPTED:
            return [event.workflow_execution_update_accepted_event_attributes.accepted_request.completion_callbacks]
    return []


def check_room(run: Run, update_id: str, new: Iterable[Callback]) -> None:
    check_callbacks([*run.callbacks.get(update_id, []), *new])


def due(run: Run, event: HistoryEvent) -> list[tuple[str, Callback]]:
    """The callbacks that an update's completion or the run's close sets off, each with its update id."""
    if event.event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_UPDATE_COMPLETED:
        ended = [event.workflow_execution_update_completed_event_attributes.meta.update_id]
    elif event is run.close:
        # Sorted, since a load may attach them in another order.
        ended = [id for id in sorted(run.callbacks) if _ends_with_run(run, id, event)]
    else:
        ended = []
    return [(id, callback) for id in ended for callback in run.callbacks.get(id, ())]


def at_key(run: Run, key: int) -> tuple[str, Callback]:
    return due(run, run.outbox[key])[callback_number(key)]


def have_been_due(run: Run, update_id: str) -> bool:
    if update_id in run.updates and run.updates[update_id].completed_event_id:
        return True
    return run.close is not None and _ends_with_run(run, update_id, run.close)


def keys_set_off_by(run: Run, events: Iterable[HistoryEvent]) -> list[int]:
    """The outbox keys of the callbacks that are due at these events."""
    by_id = {event.event_id: event for event in events}
    return [callback_key(id, number) for id, event in by_id.items() for number in range(len(due(run, event)))]


def add_to_outbox(run: Run, event: HistoryEvent) -> None:
    run.outbox.update(dict.fromkeys(keys_set_off_by(run, [event]), event))


def _ends_with_run(run: Run, update_id: str, close: HistoryEvent) -> bool:
    """A run that continues as new or is retried hands its callbacks on. One with a cron schedule does not."""
    if update_id != WORKFLOW:
        return update_id in run.updates and not run.updates[update_id].completed_event_id
    retry_states = (
        close.workflow_execution_failed_event_attributes.retry_state,
        close.workflow_execution_timed_out_event_attributes.retry_state,
    )
    continues = close.event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW
    return not continues and RetryState.RETRY_STATE_IN_PROGRESS not in retry_states
