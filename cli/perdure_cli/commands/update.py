"""`perdure update`"""

from typing import Any

import click

from perdure_cli import arguments, options


@click.command()
@arguments.workflow_run()
@click.argument("name")
@options.inputs
@options.wait_timeout
@options.with_client(changes=True)
async def command(client: "options.Client", workflow_id: str, name: str, inputs: tuple[Any, ...], run_id: str) -> None:
    """Send a run an update, and print the answer as JSON.

    The exit status is 1 if the update is rejected or fails. An update that times out may still take effect.
    """
    from perdure_cli.follow import print_answer

    await print_answer(client, workflow_id, run_id, lambda it: it.update(name, *inputs))
