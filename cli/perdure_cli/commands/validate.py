"""`perdure validate`"""

from pathlib import Path

import click

from perdure_cli import arguments


@click.command()
@arguments.manifest_paths
def command(paths: tuple[Path, ...]) -> None:
    """Check manifests, with no cluster.

    Each FILE is YAML or JSON, a directory of such files, or - for standard input.
    """
    from perdure_cli.manifests import load_or_exit

    for manifest in load_or_exit(paths, standalone=False).resources:
        click.echo(f"{manifest.location.title} is valid")
