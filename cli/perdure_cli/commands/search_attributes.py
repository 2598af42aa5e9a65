"""`perdure search-attributes`"""

from typing import Any

import click

from perdure_cli import options

_TYPES = ("Keyword", "Text", "Int", "Double", "Bool", "Datetime", "KeywordList")


@click.group()
def command() -> None:
    """Register the names by which runs can be filtered."""


@command.command("list")
@click.option("--all", "built_in", is_flag=True, help="Also those that every namespace has.")
@options.output("table", "json")
@options.with_client()
async def list_all(client: "options.Client", built_in: bool, output: str) -> None:
    """List the namespace's custom search attributes."""
    from perdure_cli.output import print_json, print_table

    types = await client.search_attributes.types(built_in=built_in)
    if output == "json":
        print_json(types)
    else:
        print_table(["NAME", "TYPE"], types.items())


@command.command()
@click.argument("name")
@click.argument("type", type=click.Choice(_TYPES, case_sensitive=False))
@options.with_client(changes=True)
async def add(client: "options.Client", name: str, type: Any) -> None:
    """Register a search attribute."""
    from perdure_cli.output import say

    await client.search_attributes.add(name, type)
    say(f"The namespace {client.namespace} has the search attribute {name}, of type {type}.")


@command.command()
@click.argument("name")
@options.with_client(changes=True)
async def remove(client: "options.Client", name: str) -> None:
    """Remove a search attribute. Runs can no longer set it, nor filters name it."""
    from perdure_cli.output import say

    await client.search_attributes.remove(name)
    say(f"Removed the search attribute {name}.")
