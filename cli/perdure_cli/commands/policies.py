"""`perdure policies`"""

import click

from perdure_cli import options


@click.command()
@options.with_client()
async def command(client: "options.Client") -> None:
    """Print the policies that the engine applies to a namespace, as JSON."""
    from google.protobuf.json_format import MessageToDict

    from perdure_cli.output import print_json
    from perdure_protocol.calls.admin import LIST_POLICIES

    found = await client.connection.call(LIST_POLICIES, LIST_POLICIES.request(namespace=client.namespace))
    print_json([MessageToDict(policy) for policy in found.policies])
