"""`perdure tour`"""

import click


@click.command()
@click.option("--wire", is_flag=True, help="Also print every call between roles, with its payload as proto3 JSON.")
def command(wire: bool) -> None:
    """Run one workflow, and show which role did what."""
    from perdure_cli.long_running import run
    from perdure_cli.tour import tour

    run(tour(click.echo, wire=wire))
