"""`perdure batches`"""

import click

from perdure_cli import options


@click.group()
def command() -> None:
    """List and stop the batches that --filter starts."""


@command.command("list")
@options.output("table", "json")
@options.with_client()
async def list_all(client: "options.Client", output: str) -> None:
    """List the batches of the last seven days."""
    from google.protobuf.json_format import MessageToDict
    from temporalio.api.enums.v1 import BatchOperationState, BatchOperationType

    from perdure_cli.output import print_json, print_table
    from perdure_protocol.calls.batches import DESCRIBE_BATCH, LIST_BATCHES

    connection, namespace = client.connection, client.namespace
    batches = [
        await connection.call(DESCRIBE_BATCH, DESCRIBE_BATCH.request(namespace=namespace, job_id=each.job_id))
        async for page in connection.pages(LIST_BATCHES, LIST_BATCHES.request(namespace=namespace))
        for each in page.operation_info
    ]
    if output == "json":
        print_json([MessageToDict(each) for each in batches])
        return
    rows = (
        (
            each.job_id,
            BatchOperationType.Name(each.operation_type).removeprefix("BATCH_OPERATION_TYPE_").split("_")[0].title(),
            BatchOperationState.Name(each.state).removeprefix("BATCH_OPERATION_STATE_").title(),
            f"{each.complete_operation_count}/{each.total_operation_count}",
            each.failure_operation_count,
            each.reason,
        )
        for each in batches
    )
    print_table(["ID", "ACTION", "STATUS", "DONE", "REFUSED", "REASON"], rows)


@command.command()
@click.argument("id")
@click.option("--reason", default="Stopped from the command line", help="Shown in the list.")
@options.with_client(changes=True)
async def stop(client: "options.Client", id: str, reason: str) -> None:
    """Stop a batch. What it has done stays done."""
    from perdure_cli.output import say
    from perdure_protocol.calls.batches import STOP_BATCH

    await client.connection.call(STOP_BATCH, STOP_BATCH.request(namespace=client.namespace, job_id=id, reason=reason))
    say(f"Stopped the batch {id}.")
