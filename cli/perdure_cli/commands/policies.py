"""`perdure policies`"""

import click

from perdure_cli import options


@click.command()
@options.connected
def command(target: options.Target) -> None:
    """Print the policies that the engine applies to a namespace, as JSON."""
    from google.protobuf.json_format import MessageToDict

    import perdure
    from perdure_cli.output import print_json
    from perdure_cli.session import run_with_client
    from perdure_protocol.calls.admin import LIST_POLICIES

    async def main(client: perdure.Client) -> None:
        found = await client.connection.call(LIST_POLICIES, LIST_POLICIES.request(namespace=client.namespace))
        print_json([MessageToDict(policy) for policy in found.policies])

    run_with_client(target, main)
