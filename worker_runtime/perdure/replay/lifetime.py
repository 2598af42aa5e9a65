"""How a run's code begins and ends, and which exceptions end it."""

import asyncio
import logging
from typing import TYPE_CHECKING, Any

from temporalio.api.command.v1 import Command
from temporalio.api.enums.v1 import CommandType
from temporalio.api.history.v1 import History

from perdure.failures import Cancelled, Failure, invalid_input, write_failure
from perdure.payloads import ANY, PayloadError
from perdure.replay.faults import Interrupt, Stalled
from perdure.replay.run import Run
from perdure_protocol.limits import MESSAGE_BYTES, MIB
from perdure_protocol.names import UNREAD_SIGNALS_HEADER

if TYPE_CHECKING:
    from perdure.workflows import Workflow

# What is left of a message after the next run's input and memo.
_MOST_CARRIED_BYTES = MESSAGE_BYTES - 5 * MIB
_COMPLETE = CommandType.COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION

log = logging.getLogger("perdure.worker")


class ContinueAsNew(BaseException):
    def __init__(self, command: Command) -> None:
        self.command = command


async def main(run: Run, workflow: "Workflow[..., Any]") -> None:
    run.signature = workflow.signature
    try:
        try:
            args = workflow.signature.decode(run.started.input)
        except PayloadError as error:
            raise invalid_input(error) from None
        assert workflow.function
        result = await workflow.function(*args)
        command = Command(command_type=_COMPLETE)
        workflow.signature.result.encode(
            result, command.complete_workflow_execution_command_attributes.result.payloads.add(), "The result"
        )
        run.close_with(command)
    except BaseException as error:
        if not run.discarded:
            _end_with(error, run, workflow)


def _end_with(error: BaseException, run: Run, workflow: "Workflow[..., Any]") -> None:
    if isinstance(error, Cancelled) or (run.cancel_requested and isinstance(error, asyncio.CancelledError)):
        command = Command(command_type=CommandType.COMMAND_TYPE_CANCEL_WORKFLOW_EXECUTION)
        command.cancel_workflow_execution_command_attributes.SetInParent()
        run.close_with(command)
    elif (failure := failure_in(error, run, workflow)) is not None:
        command = Command(command_type=CommandType.COMMAND_TYPE_FAIL_WORKFLOW_EXECUTION)
        write_failure(failure, command.fail_workflow_execution_command_attributes.failure, run.started.retry_policy)
        run.close_with(command)


def failure_in(error: BaseException, run: Run, workflow: "Workflow[..., Any]") -> BaseException | None:
    """The failure to record for an exception that nothing caught. A bug has none, and stalls the run."""
    leaves = _leaves(error)
    for leaf in leaves:
        if isinstance(leaf, ContinueAsNew):
            run.close_with(leaf.command)
            return None
        if isinstance(leaf, Stalled | Interrupt) or not isinstance(leaf, (Failure, TimeoutError, *workflow.fails_on)):
            run.loop.fault = run.loop.fault or leaf
            return None
    return leaves[0]


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]


def take_over_unread(run: Run) -> None:
    header = run.started.header.fields
    if UNREAD_SIGNALS_HEADER in header:
        for event in History.FromString(header[UNREAD_SIGNALS_HEADER].data).events:
            if event.HasField("workflow_execution_update_admitted_event_attributes"):
                run.reapply(event)
            elif event.HasField("workflow_execution_cancel_requested_event_attributes"):
                run.cancel_unheard = True
            else:
                signal = event.workflow_execution_signaled_event_attributes
                run.post(signal.signal_name, signal.input)
        del header[UNREAD_SIGNALS_HEADER]


def hand_over_unread(run: Run, closing: Command) -> None:
    """Signals, updates and a cancellation that the code has not taken go to the run that it continues as."""
    unread = {name: mailbox.unread for name, mailbox in run.mailboxes.items() if mailbox.unread}
    if not (unread or run.reapplied or run.cancel_unheard) or run.replaying:
        return
    if not run.continuing:
        if unread:
            log.warning("The workflow %s ends with signals unread: %s.", run.workflow_id, ", ".join(unread))
        if run.reapplied:
            log.warning("The workflow %s ends before %d updates ran again.", run.workflow_id, len(run.reapplied))
        return
    carried = History()
    for name, held in unread.items():
        for payloads in held:
            signal = carried.events.add().workflow_execution_signaled_event_attributes
            signal.signal_name = name
            signal.input.CopyFrom(payloads)
    for request in run.reapplied.values():
        carried.events.add().workflow_execution_update_admitted_event_attributes.request.CopyFrom(request)
    if run.cancel_unheard:
        carried.events.add().workflow_execution_cancel_requested_event_attributes.SetInParent()
    if carried.ByteSize() > _MOST_CARRIED_BYTES:
        raise Stalled(
            f"{len(carried.events)} signals are unread, and at most {_MOST_CARRIED_BYTES // MIB} MiB of them can be "
            "carried over. Read them before continue_as_new()."
        )
    header = closing.continue_as_new_workflow_execution_command_attributes.header
    ANY.encode(carried.SerializeToString(), header.fields[UNREAD_SIGNALS_HEADER])
