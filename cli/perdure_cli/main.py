"""The `perdure` command. Each verb is a module in `commands`, which imports the engine only when it runs."""

import importlib
import pkgutil

import click

from perdure_cli import commands


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command


@click.group(cls=_Verbs)
@click.version_option(package_name="perdure")
def main() -> None:
    """Perdure, a durable workflow engine for Kubernetes."""
