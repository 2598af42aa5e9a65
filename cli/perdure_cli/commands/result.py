"""`perdure result`"""

import click

from perdure_cli import arguments, options


@click.command()
@arguments.workflow_run()
@options.wait_timeout
@options.connected
def command(target: options.Target, workflow_id: str, run_id: str, timeout: float | None) -> None:
    """Wait for a workflow, and print its result as JSON.

    What it waits for goes to stderr. The exit status is 1 if it does not complete.
    """
    from perdure_cli.follow import print_result
    from perdure_cli.session import run_with_client

    run_with_client(target, lambda client: print_result(client, workflow_id, run_id), timeout=timeout)
