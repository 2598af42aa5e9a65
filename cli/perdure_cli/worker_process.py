"""Runs a worker as a process, with its probes, its deletion cost and its shutdown."""

import asyncio
import contextlib
import logging
import os
import sys
import threading
from typing import Any

import click

import perdure
from perdure_cli import deletion_cost
from perdure_cli.long_running import until_stopped
from perdure_cli.probes import serve_probes
from perdure_protocol.stream.client import StreamEndpoint

log = logging.getLogger("perdure.worker")

_REPLAY_GATE_RETRY_SECONDS = 30


async def run_worker(
    address: str, namespace: str, health: str | None, client_options: dict[str, Any], options: dict[str, Any]
) -> None:
    ready = threading.Event()
    async with contextlib.AsyncExitStack() as stack:
        try:
            endpoint = StreamEndpoint(address)
            stack.push_async_callback(endpoint.close)
            client = perdure.Client(endpoint, namespace, storage=perdure.Storage.from_environment(), **client_options)
            worker = perdure.Worker(client, **options)
        except (perdure.CallError, ValueError) as error:
            raise click.ClickException(str(error)) from None
        if health:
            stack.enter_context(serve_probes(health, ready, worker))
        if pod := os.environ.get("PERDURE_POD_NAME"):
            stack.callback(asyncio.create_task(deletion_cost.publish(namespace, pod, lambda: worker.busy)).cancel)
        serving = asyncio.create_task(_serve(worker, ready))
        try:
            await until_stopped(serving)
        except perdure.CallError as error:
            raise click.ClickException(str(error)) from None
        log.info("Stopping, with %d tasks running.", worker.busy)
        serving.cancel()
        await asyncio.wait([serving])


async def _serve(worker: perdure.Worker, ready: threading.Event) -> None:
    def announce() -> None:
        ready.set()
        click.echo(f"Serving the task queue {worker.task_queue}, as the build {worker.build_id}", err=True)

    while True:
        try:
            await worker.run(on_ready=announce)
        except perdure.ReplayGateClosed as closed:
            # Keep trying: once the runs that do not replay end or are reset, the rollout can continue.
            log.error("%s", closed)
            await asyncio.sleep(_REPLAY_GATE_RETRY_SECONDS)


def exit_if_activities_hang() -> None:
    """Python waits at exit for every pool thread, and an activity that outlived the grace period may never end."""
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("perdure-activity")]
    for thread in threads:
        thread.join(0.1)
        if thread.is_alive():
            logging.shutdown()
            sys.stdout.flush()
            os._exit(0)
