"""`perdure terminate`"""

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
    """End a run at once. None of its code runs."""
    from perdure_cli.steering import end_runs

    end_runs(target, "terminate", **asked)
