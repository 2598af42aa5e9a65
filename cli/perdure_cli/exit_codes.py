"""Exit statuses, which scripts rely on."""

from enum import IntEnum

import click

from perdure_cli.output import plain


class ExitCode(IntEnum):
    # The command itself worked, but the workflow did not complete, or a handler or a check failed.
    FAILED = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    REFUSED = 4
    DENIED = 5
    UNREACHABLE = 6
    TIMED_OUT = 7
    INTERRUPTED = 130


class CommandExit(click.ClickException):
    def __init__(self, status: ExitCode, message: str) -> None:
        super().__init__(plain(message, lines=True))
        self.exit_code = status  # type: ignore[misc]
