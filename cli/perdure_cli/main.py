"""The `perdure` command. Each verb is a module in `commands`, which imports the engine only when it runs."""

import difflib
import importlib
import pkgutil

import click

from perdure_cli import commands

_SECTIONS = {
    "Run things": ("run", "server", "worker", "start"),
    "Look": ("list", "describe", "history", "result", "queues", "web"),
    "Steer": ("signal", "query", "update", "cancel", "terminate", "suspend", "resume", "rerun", "purge"),
    "Check": ("validate", "replay", "verify"),
}
# As with kubectl, these may come before the verb.
_LEADING = ("-n", "--namespace", "--address", "--context", "--kubeconfig")


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        verb = 0
        while verb < len(args) and args[verb].partition("=")[0] in _LEADING:
            verb += 1 if "=" in args[verb] else 2
        return super().parse_args(ctx, [*args[verb : verb + 1], *args[:verb], *args[verb + 1 :]])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        verbs = self.list_commands(ctx)
        if args[0] not in verbs and not ctx.resilient_parsing and (close := difflib.get_close_matches(args[0], verbs)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {close[0]}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        placed = [verb for verbs in _SECTIONS.values() for verb in verbs]
        others = [verb for verb in self.list_commands(ctx) if verb not in placed]
        for title, verbs in {**_SECTIONS, "Other": others}.items():
            found = [(verb, self.get_command(ctx, verb)) for verb in verbs]
            if rows := [(verb.ljust(12), it.get_short_help_str(100)) for verb, it in found if it and not it.hidden]:
                with formatter.section(title):
                    formatter.write_dl(rows)


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="perdure")
def main() -> None:
    """Perdure, a durable workflow engine for Kubernetes."""
