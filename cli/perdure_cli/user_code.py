"""Loads the workflows and activities that `worker`, `run` and `replay` are given."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

import perdure
from perdure.catalog import LoadedCode, by_name, import_source
from perdure.dependencies import by_type

Loaded = TypeVar("Loaded")

_LOADERS = ("perdure", "perdure_cli", "importlib")


def load_code(sources: Sequence[str]) -> LoadedCode:
    """Raises ClickException unless a worker could serve all of it."""
    loaded = [_load(perdure.load, source) for source in sources]
    try:
        workflows = by_name((each for found in loaded for each in found.workflows), perdure.Workflow)
        activities = by_name((each for found in loaded for each in found.activities), perdure.Activity)
        providers = by_type(each for found in loaded for each in found.dependencies)
    except (TypeError, ValueError, NameError) as error:
        raise click.ClickException(f"{', '.join(sources)} cannot be served: {error}") from None
    return LoadedCode(list(workflows.values()), list(activities.values()), list(providers.values()))


def load_codec(reference: str) -> Any:
    codec = _load_object(reference)
    if isinstance(codec, type) or not (hasattr(codec, "encode") and hasattr(codec, "decode")):
        raise click.BadParameter(f"{reference} is not an object with the methods encode and decode.")
    return codec


def load_middleware(reference: str) -> Any:
    if not callable(middleware := _load_object(reference)):
        raise click.BadParameter(f"{reference} is not a function.")
    return middleware


def _load_object(reference: str) -> object:
    source, _, name = reference.rpartition(":")
    if not source:
        raise click.BadParameter("Name a module or a file, and an object in it, as in shop.setup:name.")
    if (found := getattr(_load(import_source, source), name, None)) is None:
        raise click.BadParameter(f"{source} has no object {name}.")
    return found


def _load(load: Callable[[str], Loaded], source: str) -> Loaded:
    try:
        return load(source)
    except perdure.LoadError as error:
        raise click.ClickException(str(error)) from None
    except Exception as error:
        # Drop the loader's own frames, so that the traceback starts in the user's code.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _LOADERS:
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        raise click.ClickException(f"{source} cannot be imported.\n{trace}") from None
