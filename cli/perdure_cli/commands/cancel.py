"""`perdure cancel`"""

from typing import Any

import click

from perdure_cli import options


@click.command()
@options.workflow_id(required=False)
@options.run_id
@options.reason
@options.in_bulk
@options.connected
def command(target: options.Target, **asked: Any) -> None:
    """Ask a run to stop. Its code can clean up first."""
    from perdure_cli.steering import end_runs

    end_runs(target, "cancel", **asked)
