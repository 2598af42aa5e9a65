"""`perdure replay`"""

from pathlib import Path

import click

from perdure_cli import options


@click.command()
@click.argument("source", metavar="FILE_OR_MODULE")
@click.argument("histories", nargs=-1, type=click.Path(exists=True, path_type=Path), metavar="[HISTORY]...")
@click.option("--task-queue", metavar="NAME", help="Only the open runs on this queue.")
@click.option("--limit", type=click.IntRange(1), help="Only a sample of this many open runs.")
@options.connected
def command(
    target: options.Target, source: str, histories: tuple[Path, ...], task_queue: str | None, limit: int | None
) -> None:
    """Check that code can replay exported histories or, given none, the server's open runs.

    A HISTORY is a file in Temporal's JSON, or a directory of them. No activity runs, and no run changes.
    Exits with 1 if any history diverges, or if none of those given could be checked.
    """
    import perdure
    from perdure.catalog import Catalog
    from perdure.replayer import ReplayResult, check_open_runs, parse_history, try_replay
    from perdure_cli.output import say
    from perdure_cli.session import run_with_client
    from perdure_cli.user_code import load_code

    catalog = Catalog(load_code([source]).workflows)
    if not catalog.workflows:
        raise click.ClickException(f"{source} has no @perdure.workflow.")
    catalog.watchdog.start(10)
    verdicts: list[ReplayResult] = []

    def show(verdict: ReplayResult) -> None:
        verdicts.append(verdict)
        if verdict.error or verdict.skipped:
            say(str(verdict))

    async def check_server(client: perdure.Client) -> None:
        async for verdict in check_open_runs(client, catalog, task_queue, limit):
            show(verdict)

    for file in (file for path in histories for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])):
        try:
            show(try_replay(str(file), catalog, parse_history(file.read_bytes()).events))
        except (ValueError, OSError) as error:
            raise click.ClickException(f"{file}: {error}") from None
    if not histories:
        run_with_client(target, check_server)
    diverged = sum(verdict.error is not None for verdict in verdicts)
    left_out = sum(bool(verdict.skipped) for verdict in verdicts)
    say(f"{len(verdicts) - diverged - left_out} replayed, {diverged} diverged, {left_out} left out")
    if diverged or (histories and left_out == len(verdicts)):
        raise SystemExit(1)
