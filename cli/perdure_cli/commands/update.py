"""`perdure update`"""

from functools import partial
from typing import Any

import click

from perdure_cli import arguments, options


@click.command()
@arguments.workflow_run()
@click.argument("name")
@options.inputs
@options.wait_timeout
@options.connected
def command(
    target: options.Target, workflow_id: str, name: str, inputs: tuple[Any, ...], run_id: str, timeout: float | None
) -> None:
    """Send a run an update, and print the answer as JSON.

    The exit status is 1 if the update is rejected or fails. An update that times out may still take effect.
    """
    from perdure_cli.follow import print_answer
    from perdure_cli.session import run_with_client

    update = partial(print_answer, workflow_id=workflow_id, run_id=run_id, ask=lambda it: it.update(name, *inputs))
    run_with_client(target, update, changes=True, timeout=timeout)
