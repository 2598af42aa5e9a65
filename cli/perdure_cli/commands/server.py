"""`perdure server`"""

from pathlib import Path

import click

from perdure_protocol.names import DEFAULT_ADDRESS


@click.command()
@click.option(
    "--listen", default=DEFAULT_ADDRESS, show_default=True, metavar="HOST:PORT", help="For clients and workers."
)
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the embedded store keeps its data.  [default: .perdure]",
)
@click.option("--etcd", metavar="URL,...", help="Keep the data in etcd. Servers on one etcd form a cluster.")
@click.option(
    "--kubeconfig",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Also run the operator, against this cluster.",
)
@click.option(
    "--role",
    "roles",
    type=click.Choice(["frontend", "history", "matching"]),
    multiple=True,
    help="Run only this role. May be repeated.",
)
@click.option("--peer-listen", default="127.0.0.1:0", metavar="HOST:PORT", help="For other servers on the same etcd.")
@click.option("--allow-unauthenticated", is_flag=True, help="Listen beyond loopback, open to anyone who can connect.")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="warning")
def command(
    listen: str,
    data_dir: Path | None,
    etcd: str | None,
    kubeconfig: Path | None,
    roles: tuple[str, ...],
    peer_listen: str,
    allow_unauthenticated: bool,
    log_level: str,
) -> None:
    """Run the engine."""
    from perdure_cli.running import run, until_stopped
    from perdure_protocol.errors import CallError
    from perdure_server.serve import serve
    from perdure_server.settings import ROLES, BadSettings, Settings

    async def main() -> None:
        settings = Settings(
            listen=listen,
            data_dir=data_dir or (None if etcd else Path(".perdure")),
            etcd=tuple(url.strip() for url in etcd.split(",")) if etcd else (),
            kubeconfig=kubeconfig,
            roles=roles or ROLES,
            peer_listen=peer_listen,
            allow_unauthenticated=allow_unauthenticated,
        )
        async with serve(settings) as server:
            click.echo(f"Serving on {server.address}", err=True)
            await until_stopped(server.broken)

    try:
        run(main(), log_level)
    except (BadSettings, CallError, OSError) as error:
        raise click.ClickException(str(error)) from None
