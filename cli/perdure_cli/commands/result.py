"""`perdure result`"""

import click

from perdure_cli import arguments, options


@click.command()
@arguments.workflow_run()
@options.wait_timeout
@options.with_client()
async def command(client: "options.Client", workflow_id: str, run_id: str) -> None:
    """Wait for a workflow, and print its result as JSON.

    What it waits for goes to stderr. The exit status is 1 if it does not complete.
    """
    from perdure_cli.follow import print_result

    await print_result(client, workflow_id, run_id)
