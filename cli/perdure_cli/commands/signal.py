"""`perdure signal`"""

from typing import Any

import click

from perdure_cli import arguments, options


@click.command()
@arguments.workflow_run(required=False)
@click.argument("name", required=False, metavar="NAME")
@options.one_input
@click.option("--key", help="Of signals with the same name and key, the workflow gets only the first.")
@options.batch
@options.connected
def command(
    target: options.Target,
    workflow_id: str | None,
    name: str | None,
    input: Any,
    key: str | None,
    run_id: str,
    batch: options.Batch,
) -> None:
    """Send a signal to a run, or to all that match a filter."""
    if name is None and batch.filter is not None:
        workflow_id, name = None, workflow_id
    if not name:
        raise click.UsageError("Give a WORKFLOW_ID or --filter, and the signal's NAME.")
    batch.check_selection(workflow_id, run_id)
    if key and batch.filter:
        raise click.UsageError("--key goes with a WORKFLOW_ID, not with --filter.")

    import perdure
    from perdure.client.selection import OPEN
    from perdure_cli.batch import for_matching
    from perdure_cli.control import open_run
    from perdure_cli.output import say
    from perdure_cli.session import run_with_client

    async def main(client: perdure.Client) -> None:
        if workflow_id is None:
            await for_matching(client, "signal", batch, OPEN, lambda runs: runs.signal(name, input))
            return
        await open_run(client, workflow_id, run_id)
        if not batch.dry_run:
            await client.handle(workflow_id, run_id=run_id).signal(name, input, key=key)
        say(f"{'Would send' if batch.dry_run else 'Sent'} {name} to {workflow_id}.")

    run_with_client(target, main, changes=not batch.dry_run)
