"""Acting on all runs that match a filter."""

import contextlib
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Iterator

import click
from temporalio.api.workflowservice import v1 as api

import perdure
from perdure.client.selection import Selection, Tally
from perdure_cli.exit_codes import CommandExit, ExitCode
from perdure_cli.output import progress, say
from perdure_cli.run_output import print_runs
from perdure_protocol import calls

_SAMPLE = 20
_DONE = {"cancel": "Sent a cancellation to", "terminate": "Terminated", "signal": "Signaled", "purge": "Purged"}


def runs_text(count: int) -> str:
    return f"{count:,} run{'s' * (count != 1)}"


async def for_matching(
    client: perdure.Client,
    verb: str,
    filter: str,
    among: str,
    dry_run: bool,
    yes: bool,
    act: Callable[[Selection], Awaitable[Tally]],
) -> None:
    """`among` is a condition for the runs that the verb applies to, so that the person is told the right number."""
    if not await _agreed(client, verb, await Selection(client.connection, filter).narrowed(among), dry_run, yes):
        return
    with progress() as show:
        tally = await act(Selection(client.connection, filter, lambda now: show(_share_done(now))))
    say(f"{_DONE[verb]} {runs_text(tally.done)}.")
    if tally.refused or tally.reasons:
        reasons = "\n".join(tally.reasons[:_SAMPLE]) or "The server's log says why."
        raise CommandExit(ExitCode.REFUSED, f"Not all were done; {runs_text(tally.refused)} refused.\n{reasons}")


def _share_done(tally: Tally) -> str:
    return f"{min(100 * tally.done // max(tally.matched, 1), 100)}% of {runs_text(tally.matched)} done"


async def _agreed(client: perdure.Client, verb: str, filter: str, dry_run: bool, yes: bool) -> bool:
    """False for a dry run, or if nothing matches. If the person declines, the command is aborted."""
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
        return False
    if not yes:
        with _interruptible():
            click.confirm(f"{verb.title()} {runs_text(count)} in the namespace {client.namespace}?", abort=True)
    return True


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """The event loop's handler would only note a Ctrl-C, and leave the prompt waiting."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
