"""`perdure suspend`"""

import click

from perdure_cli import options


@click.command()
@options.workflow_id()
@options.run_id
@options.reason
@options.connected
def command(target: options.Target, workflow_id: str, run_id: str, reason: str) -> None:
    """Hold a run still. Signals and results that arrive are kept."""
    from perdure_cli.session import perform
    from perdure_cli.steering import set_suspended

    perform(target, lambda client: set_suspended(client, workflow_id, run_id, reason, suspend=True), changes=True)
