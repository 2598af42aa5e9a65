"""`perdure verify`"""

import click

from perdure_cli import arguments, options


@click.command()
@arguments.workflow_run()
@options.output("text", "json")
@options.with_client()
async def command(client: "options.Client", workflow_id: str, run_id: str, output: str) -> None:
    """Check the signatures on a run's stored history.

    The exit status is 1 if it has been tampered with, or if any of it is not signed.
    """
    from perdure_cli.exit_codes import CommandExit, ExitCode
    from perdure_cli.output import print_json, say

    found = await client.handle(workflow_id, run_id=run_id).verify()
    signed, unsigned, corruption = found.signed_records, found.unsigned_records, found.fault
    if output == "json":
        print_json({"runId": found.run_id, "signed": signed, "unsigned": unsigned, "fault": corruption or None})
    if corruption:
        raise CommandExit(ExitCode.FAILED, f"The history of {workflow_id} is not intact: {corruption}")
    if unsigned:
        message = f"{unsigned:,} of the {signed + unsigned:,} records of {workflow_id} are not signed"
        raise CommandExit(ExitCode.FAILED, f"{message}: the server had no signing key when it wrote them.")
    if output == "text":
        say(f"The history of {workflow_id} is intact. Signed records: {signed:,}.")
