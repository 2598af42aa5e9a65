"""Loads manifests for `perdure run` and `perdure validate`, so that both report the same errors."""

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from perdure_model.resources.manifests import Manifests, load_manifests
from perdure_operator.reconcilers.dry_run import dry_run


def load_or_exit(paths: Sequence[Path], standalone: bool) -> Manifests:
    """Unless the files must be `standalone`, they may refer to definitions that are elsewhere."""
    loaded = load_manifests(paths)
    errors = loaded.errors
    if not errors:
        for manifest, error, missing in asyncio.run(dry_run(loaded.resources)):
            if missing and not standalone:
                click.echo(f"Note: {manifest.location.report(error)}", err=True)
            else:
                errors.append(manifest.location.report(error))
    if not (errors or loaded.resources):
        found = f", only {', '.join(map(repr, loaded.others[:3]))}" if loaded.others else ""
        errors.append(f"{', '.join(map(str, paths))}: there is no resource of perdure.io in it{found}")
    if errors:
        click.echo("\n".join(errors), err=True)
        sys.exit(1)
    for title in loaded.others:
        click.echo(f"Note: {title} is not Perdure's, and is ignored.", err=True)
    return loaded
