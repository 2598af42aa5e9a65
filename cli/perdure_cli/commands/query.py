"""`perdure query`"""

from typing import Any

import click

from perdure_cli import arguments, options


@click.command()
@arguments.workflow_run()
@click.argument("name")
@options.inputs
@options.with_client()
async def command(client: "options.Client", workflow_id: str, name: str, inputs: tuple[Any, ...], run_id: str) -> None:
    """Query a run, and print the answer as JSON.

    A worker must answer it. The query __stack_trace tells where the code waits.
    """
    from perdure_cli.follow import print_answer

    await print_answer(client, workflow_id, run_id, lambda it: it.query(name, *inputs))
