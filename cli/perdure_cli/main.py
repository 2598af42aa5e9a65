"""The `perdure` command. Each subcommand is a module in `commands`, which imports the engine only when it runs."""

import difflib
import importlib
import pkgutil

import click

from perdure_cli import commands

_SECTIONS = {
    "Run": ("run", "server", "worker", "start"),
    "Inspect": ("list", "describe", "history", "result", "queues", "web"),
    "Control": ("signal", "query", "update", "cancel", "terminate", "suspend", "resume", "rerun", "purge"),
    "Check": ("validate", "replay", "verify"),
}
# As with kubectl, these options may come before the subcommand.
_LEADING_OPTIONS = ("-n", "--namespace", "--address", "--context", "--kubeconfig")


class _Subcommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        index = 0
        while index < len(args) and args[index].partition("=")[0] in _LEADING_OPTIONS:
            index += 1 if "=" in args[index] else 2
        leading, rest = args[:index], args[index:]
        return super().parse_args(ctx, [*rest[:1], *leading, *rest[1:]])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] not in names and not ctx.resilient_parsing and (close := difflib.get_close_matches(args[0], names)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {close[0]}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        listed = [name for names in _SECTIONS.values() for name in names]
        others = [name for name in self.list_commands(ctx) if name not in listed]
        for title, names in {**_SECTIONS, "Other": others}.items():
            found = [(name, self.get_command(ctx, name)) for name in names]
            if rows := [(name.ljust(12), it.get_short_help_str(100)) for name, it in found if it and not it.hidden]:
                with formatter.section(title):
                    formatter.write_dl(rows)


@click.group(cls=_Subcommands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="perdure")
def main() -> None:
    """Perdure, a durable workflow engine for Kubernetes."""
