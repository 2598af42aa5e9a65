"""`perdure purge`"""

from functools import partial

import click

from perdure_cli import arguments, options


@click.command()
@arguments.workflow_run(required=False, help="Only this run, not every run of the workflow.")
@click.option("-r", "--recursive", is_flag=True, help="Also all their descendants, in any namespace.")
@click.option("--force", is_flag=True, help="Also open runs, which are terminated first.")
@options.batch
@options.connected
def command(
    target: options.Target, workflow_id: str | None, run_id: str, recursive: bool, force: bool, batch: options.Batch
) -> None:
    """Delete finished runs and their histories, permanently.

    With --filter, the number shown beforehand leaves out the children that --recursive adds.
    """
    batch.check_selection(workflow_id, run_id)
    import perdure
    from perdure.client.selection import CLOSED, Selection
    from perdure_cli.batch import for_matching, runs_text
    from perdure_cli.output import say
    from perdure_cli.session import run_with_client

    async def main(client: perdure.Client) -> None:
        if workflow_id is None:
            among = "WorkflowId != ''" if force else CLOSED
            purge = partial(Selection.purge, recursive=recursive, force=force)
            await for_matching(client, "purge", batch, among, purge)
        else:
            handle = client.handle(workflow_id, run_id=run_id)
            count = await handle.purge(recursive=recursive, force=force, dry_run=batch.dry_run)
            say(f"{'Would purge' if batch.dry_run else 'Purged'} {runs_text(count)}.")

    run_with_client(target, main, changes=not batch.dry_run)
