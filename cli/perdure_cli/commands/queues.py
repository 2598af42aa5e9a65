"""`perdure queues`"""

import time

import click

from perdure_cli import options


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@options.output("table", "json")
@options.with_client()
async def command(client: "options.Client", names: tuple[str, ...], output: str) -> None:
    """Show task queues' backlogs. With names, also their workers."""
    from perdure_cli.output import note, print_json, print_table, say
    from perdure_model.presentation.durations import format_duration, format_relative_time
    from perdure_model.presentation.task_queues import QueueView, describe_queues, queue_names
    from perdure_protocol.conversions import time_text

    def as_json(queue: QueueView) -> dict[str, object]:
        return {
            "name": queue.name,
            "backlog": {kind: stats.approximate_backlog_count for kind, stats in queue.stats.items()},
            "longestWaitSeconds": queue.oldest / 1e9,
            "running": queue.running,
            "workers": [
                {"identity": it.identity, "takes": it.kinds, "build": it.build, "lastPoll": time_text(it.last_seen)}
                for it in queue.workers
            ],
        }

    def as_row(queue: QueueView) -> tuple[object, ...]:
        backlogs = (stats.approximate_backlog_count for stats in queue.stats.values())
        wait = format_duration(queue.oldest) if queue.backlog else "-"
        workers = f"{len(queue.workers)} (none takes these tasks)" if queue.unserved else len(queue.workers)
        return queue.name, *backlogs, wait, queue.running, workers

    engine, namespace, now = client.connection, client.namespace, time.time_ns()
    queues = await describe_queues(engine, namespace, names or await queue_names(engine, namespace))
    if output == "json":
        print_json([as_json(queue) for queue in queues])
    elif not queues:
        note(f"No task queue in the namespace {namespace} has tasks or workers.")
    else:
        headings = ["NAME", "WORKFLOW BACKLOG", "ACTIVITY BACKLOG", "LONGEST WAIT", "RUNNING", "WORKERS"]
        print_table(headings, map(as_row, queues))
        if names and (workers := [(queue.name, it) for queue in queues for it in queue.workers]):
            say("")
            rows = (
                (it.identity, name, ", ".join(it.kinds), it.build or "-", format_relative_time(it.last_seen, now))
                for name, it in workers
            )
            print_table(["WORKER", "QUEUE", "TAKES", "BUILD", "LAST POLL"], rows)
