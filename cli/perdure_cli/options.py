"""The options that subcommands share. `--help` imports this module, so it must import nothing heavy."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

from perdure_protocol.names import DEFAULT_ADDRESS

Function = TypeVar("Function", bound=Callable[..., Any])


class Target(NamedTuple):
    """The connection options. A field is None if its option was not given."""

    namespace: str | None
    address: str | None
    context: str | None
    kubeconfig: Path | None
    request_timeout: float


class _Duration(click.ParamType[float]):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        from perdure_protocol.util.go_duration import parse_go_duration

        try:
            seconds = parse_go_duration(value) / 1e9
        except ValueError as error:
            self.fail(f"{error}.", param, ctx)
        if not seconds:
            self.fail("It must be more than zero.", param, ctx)
        return seconds


class _Json(click.ParamType[Any]):
    """Converts to a Payload."""

    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from perdure_model.presentation.payloads import json_payload

        try:
            if value.startswith("@"):
                with click.open_file(value[1:], encoding="utf-8-sig") as file:
                    value = file.read()
            return json_payload(value)
        except OSError as error:
            self.fail(f"Cannot read {error.filename}: {error.strerror}.", param, ctx)
        except ValueError as error:
            self.fail(f"""It is not JSON: {error}. Text needs quotes of its own, as in '"Ada"'.""", param, ctx)


DURATION = _Duration()
JSON = _Json()


def connected(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that say where to connect, and passes them as `target`."""

    @click.option("-n", "--namespace", metavar="NAME", envvar="PERDURE_NAMESPACE", help="Default: the context's.")
    @click.option("--address", metavar="HOST:PORT", envvar="PERDURE_ADDRESS", help=f"Default: {DEFAULT_ADDRESS}.")
    @click.option("--context", metavar="NAME", help="Reach the engine in this kube context's cluster.")
    @click.option("--kubeconfig", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="As in kubectl.")
    @click.option("--request-timeout", type=DURATION, default="30s", show_default=True, help="For each call.")
    @functools.wraps(function)
    def with_target(**values: Any) -> None:
        function(target=Target(*(values.pop(name) for name in Target._fields)), **values)

    return with_target


def output(*formats: str) -> Callable[[Function], Function]:
    """The first format is the default."""
    return click.option("-o", "--output", type=click.Choice(formats), default=formats[0], show_default=True)


def batch(function: Function) -> Function:
    help = "Act on all runs that match, such as \"WorkflowType = 'order'\"."
    function = click.option("-y", "--yes", is_flag=True, help="With --filter, do not ask first.")(function)
    function = click.option("--dry-run", is_flag=True, help="Only say what would be done.")(function)
    return click.option("--filter", metavar="FILTER", help=help)(function)


def check_selection(workflow_id: str | None, run_id: str, filter: str | None) -> None:
    if (workflow_id is None) == (filter is None):
        raise click.UsageError("Give either a WORKFLOW_ID or --filter.")
    if filter is not None and run_id:
        raise click.UsageError("--run-id goes with a WORKFLOW_ID, not with --filter.")
    # An unset shell variable must not select every run.
    if filter is not None and not filter.strip():
        raise click.UsageError("The filter is empty. For every run, give \"WorkflowId != ''\".")


reason = click.option("--reason", default="", help="Recorded in the history.")
inputs = click.option(
    "-i", "--input", "inputs", type=JSON, multiple=True, help="An argument, or @FILE, or @- for stdin. May be repeated."
)
one_input = click.option("-i", "--input", type=JSON, help="The value, or @FILE, or @- for stdin.")
wait_timeout = click.option("--timeout", type=DURATION, help="Stop waiting after this long, as in 30s or 5m.")
