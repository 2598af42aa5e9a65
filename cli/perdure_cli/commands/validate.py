"""`perdure validate`"""

from pathlib import Path

import click


@click.command()
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path, allow_dash=True))
def command(paths: tuple[Path, ...]) -> None:
    """Check manifests, with no cluster.

    Each FILE is YAML or JSON, a directory of such files, or - for standard input.
    """
    from perdure_cli.manifests import load_or_exit

    for manifest in load_or_exit(paths, standalone=False).resources:
        click.echo(f"{manifest.place.title} is valid")
