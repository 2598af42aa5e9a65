"""Builds cancel and terminate, and suspend and resume. `--help` imports this, so it must import nothing heavy."""

from typing import Any, Literal

import click

from perdure_cli import arguments, options


def cancel_or_terminate(action: Literal["cancel", "terminate"], help: str) -> click.Command:
    @click.command(help=help)
    @arguments.workflow_run(required=False)
    @options.reason
    @options.batch
    @options.connected
    def command(target: options.Target, **values: Any) -> None:
        from perdure_cli.control import end_runs

        end_runs(target, action, **values)

    return command


def suspend_or_resume(action: Literal["suspend", "resume"], help: str) -> click.Command:
    @click.command(help=help)
    @arguments.workflow_run()
    @options.reason
    @options.with_client(changes=True)
    async def command(client: "options.Client", **values: str) -> None:
        from perdure_cli.control import set_suspended

        await set_suspended(client, action == "suspend", **values)

    return command
