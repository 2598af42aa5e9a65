"""The verbs that come in pairs, with the same options. `--help` imports this, so it must stay light."""

from typing import Any, Literal

import click

from perdure_cli import arguments, options


def ending(verb: Literal["cancel", "terminate"], help: str) -> click.Command:
    @click.command(help=help)
    @arguments.workflow_id(required=False)
    @options.run_id
    @options.reason
    @options.in_bulk
    @options.connected
    def command(target: options.Target, **asked: Any) -> None:
        from perdure_cli.control import end_runs

        end_runs(target, verb, **asked)

    return command


def holding(verb: Literal["suspend", "resume"], help: str) -> click.Command:
    @click.command(help=help)
    @arguments.workflow_id()
    @options.run_id
    @options.reason
    @options.connected
    def command(target: options.Target, **asked: str) -> None:
        from perdure_cli.control import set_suspended
        from perdure_cli.session import run_with_client

        run_with_client(target, lambda client: set_suspended(client, verb == "suspend", **asked), changes=True)

    return command
