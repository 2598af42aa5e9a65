"""`perdure completion`"""

import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print a script that completes subcommands, options and workflow ids.

    \b
    bash, zsh:  source <(perdure completion bash)
    fish:       perdure completion fish | source
    """
    from click.shell_completion import shell_complete

    shell_complete(ctx.find_root().command, {}, "perdure", "_PERDURE_COMPLETE", f"{shell}_source")
