"""A worker as a process: its code, its probes and its end."""

import asyncio
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import click

import perdure
from perdure.catalog import Found
from perdure_cli import deletion_cost
from perdure_cli.running import until_stopped
from perdure_protocol.metrics import CONTENT_TYPE, exposition
from perdure_protocol.stream.client import StreamEndpoint

log = logging.getLogger("perdure.worker")

_GATE_RETRY_SECONDS = 30


def load_or_exit(sources: Sequence[str]) -> Found:
    try:
        loaded = [perdure.load(source) for source in sources]
    except perdure.LoadError as error:
        raise click.ClickException(str(error)) from None
    return Found(
        [workflow for found in loaded for workflow in found.workflows],
        [activity for found in loaded for activity in found.activities],
    )


async def work(address: str, namespace: str, health: str | None, options: dict[str, Any]) -> None:
    ready = threading.Event()
    async with contextlib.AsyncExitStack() as stack:
        endpoint = StreamEndpoint(address)
        stack.push_async_callback(endpoint.close)
        try:
            worker = perdure.Worker(perdure.Client(endpoint, namespace), **options)
        except (TypeError, ValueError, NameError) as error:
            raise click.ClickException(str(error)) from None
        if health:
            stack.enter_context(_probes(health, ready, worker))
        if pod := os.environ.get("PERDURE_POD_NAME"):
            stack.callback(asyncio.create_task(deletion_cost.publish(namespace, pod, lambda: worker.busy)).cancel)
        serving = asyncio.create_task(_serve(worker, ready))
        try:
            await until_stopped(serving)
        except perdure.CallError as error:
            raise click.ClickException(str(error)) from None
        log.info("Stopping, with %d tasks in hand.", worker.busy)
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
            # The runs may end, or be reset, and then the rollout can go on.
            log.error("%s", closed)
            await asyncio.sleep(_GATE_RETRY_SECONDS)


@contextlib.contextmanager
def _probes(address: str, ready: threading.Event, worker: perdure.Worker) -> Iterator[None]:
    """On a thread, since a busy event loop is not a dead worker."""

    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if self.path == "/metrics":
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", CONTENT_TYPE)
                self.end_headers()
                self.wfile.write(exposition(worker.collect()))
                return
            readiness = HTTPStatus.OK if ready.is_set() else HTTPStatus.SERVICE_UNAVAILABLE
            self.send_response({"/livez": HTTPStatus.OK, "/readyz": readiness}.get(self.path, HTTPStatus.NOT_FOUND))
            self.end_headers()

        def log_message(self, *args: object) -> None:
            return

    host, _, port = address.rpartition(":")
    try:
        server = ThreadingHTTPServer((host or "127.0.0.1", int(port)), Probe)
    except (OSError, ValueError, OverflowError) as error:
        raise click.ClickException(f"Cannot answer probes on {address}: {error}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], name="perdure-probes", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def leave() -> None:
    """Python waits at exit for every pool thread, and an activity that outlived its grace may never end."""
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("perdure-activity")]
    for thread in threads:
        thread.join(0.1)
        if thread.is_alive():
            logging.shutdown()
            sys.stdout.flush()
            os._exit(0)
