"""A worker's /livez, /readyz and /metrics."""

import contextlib
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import click

import perdure
from perdure_protocol.util.addresses import listening_socket
from perdure_protocol.util.metrics import CONTENT_TYPE, exposition


@contextlib.contextmanager
def serve_probes(address: str, ready: threading.Event, worker: perdure.Worker) -> Iterator[None]:
    """Serves on a thread, so that a busy event loop does not fail the liveness probe."""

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
        listener = listening_socket(host.strip("[]") or "127.0.0.1", int(port))
    except (OSError, ValueError, OverflowError) as error:
        raise click.ClickException(f"Cannot answer probes on {address}: {error}") from None
    server = ThreadingHTTPServer(listener.getsockname(), Probe, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], name="perdure-probes", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
