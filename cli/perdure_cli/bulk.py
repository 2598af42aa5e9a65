"""Acting on all runs that match a filter."""

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import click
from temporalio.api.enums.v1 import BatchOperationState
from temporalio.api.workflowservice import v1 as api

import perdure
from perdure_cli.describing import print_runs
from perdure_cli.exits import Exit, Stop
from perdure_cli.output import note, progress, say
from perdure_operator.batches.service import DESCRIBE_BATCH, START_BATCH, STOP_BATCH
from perdure_protocol import calls
from perdure_protocol.errors import FailedPrecondition
from perdure_protocol.proto.repair_pb2 import PurgeRequest
from perdure_protocol.repair_calls import PURGE

_SAMPLE = 20
_PURGES_AT_ONCE = 32
_PROGRESS_SECONDS = 0.25


def runs_text(count: int) -> str:
    return f"{count:,} run{'s' * (count != 1)}"


async def in_batch(
    client: perdure.Client, verb: str, filter: str, dry_run: bool, yes: bool, reason: str, **operation: Any
) -> None:
    """The engine does the work, and carries on if this process is killed. Ctrl-C stops it."""
    if not await _agreed(client, verb, await _narrowed(client, filter, "CloseTime IS NULL"), dry_run, yes):
        return
    call, reason = client.connection.call, reason or f"perdure {verb} --filter"
    job: dict[str, Any] = {"namespace": client.namespace, "job_id": client.connection.new_id()}
    for each in operation.values():
        each.identity = client.connection.identity
    await call(START_BATCH, api.StartBatchOperationRequest(**job, visibility_query=filter, reason=reason, **operation))
    try:
        with progress() as show:
            while (state := await call(DESCRIBE_BATCH, api.DescribeBatchOperationRequest(**job))).state == (
                BatchOperationState.BATCH_OPERATION_STATE_RUNNING
            ):
                show(f"{state.complete_operation_count:,} of {runs_text(state.total_operation_count)} done")
                await asyncio.sleep(_PROGRESS_SECONDS)
    except asyncio.CancelledError:
        await call(STOP_BATCH, api.StopBatchOperationRequest(**job, reason="Interrupted"))
        note("Stopped. What was done stays done.")
        raise
    say(f"Sent the {verb} to {runs_text(state.complete_operation_count)}.")
    if state.failure_operation_count or state.state != BatchOperationState.BATCH_OPERATION_STATE_COMPLETED:
        refused = runs_text(state.failure_operation_count)
        raise Stop(Exit.REFUSED, f"The batch did not finish well: {refused} refused it. The server's log says why.")


async def purge_matching(client: perdure.Client, filter: str, template: PurgeRequest, yes: bool) -> None:
    """One call for each run, since a batch can be neither recursive nor told to spare open runs."""
    filter = await _narrowed(client, filter, "WorkflowId != ''" if template.force else "CloseTime IS NOT NULL")
    if not (total := await _agreed(client, "purge", filter, template.dry_run, yes)):
        return
    purged = done = refused = 0

    async def purge(run: perdure.RunSummary) -> None:
        nonlocal purged, refused
        request = PurgeRequest(workflow_id=run.id, run_id=run.run_id)
        request.MergeFrom(template)
        try:
            count = (await client.connection.call(PURGE, request)).runs
            purged += count
        except perdure.NotFound:
            # It went with its parent.
            return
        except FailedPrecondition as error:
            refused += 1
            note(f"{run.id}: {error}")

    with progress() as show:
        async for runs in _in_groups(client.list(filter)):
            await asyncio.gather(*map(purge, runs))
            done += len(runs)
            show(f"{min(done * 100 // total, 100)}% of {runs_text(total)} done")
    say(f"Purged {runs_text(purged)}.")
    if refused:
        raise Stop(Exit.REFUSED, f"{runs_text(refused)} could not be purged.")


async def _in_groups(runs: AsyncIterator[perdure.RunSummary]) -> AsyncIterator[list[perdure.RunSummary]]:
    group = []
    async for run in runs:
        group.append(run)
        if len(group) == _PURGES_AT_ONCE:
            yield group
            group = []
    yield group


async def _narrowed(client: perdure.Client, filter: str, condition: str) -> str:
    # Checked alone first: inside the parentheses, "a) OR (b" would pass, and escape the condition.
    await client.count(filter)
    return f"({filter}) AND {condition}"


async def _agreed(client: perdure.Client, verb: str, filter: str, dry_run: bool, yes: bool) -> int:
    """How many runs to act on: none for a dry run, or if the person declines."""
    count = await client.count(filter)
    if count and not yes and not dry_run and not sys.stdin.isatty():
        raise click.UsageError(f"This would {verb} {runs_text(count)}. Give --yes to do it, or --dry-run to see them.")
    if count and (dry_run or not yes):
        request = api.ListWorkflowExecutionsRequest(namespace=client.namespace, query=filter, page_size=_SAMPLE)
        print_runs(list((await client.connection.call(calls.LIST, request)).executions), time.time_ns())
        if count > _SAMPLE:
            say(f"and {count - _SAMPLE:,} more")
    if dry_run or not count:
        say(f"Would {verb} {runs_text(count)}." if dry_run else f"There is no run to {verb}.")
        return 0
    if not yes:
        with _interruptible():
            click.confirm(f"{verb.title()} {runs_text(count)} in the namespace {client.namespace}?", abort=True)
    return count


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """The event loop's handler would only note a Ctrl-C, and leave the prompt waiting."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
