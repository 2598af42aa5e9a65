"""The first process of a local cluster. It starts the others, then relays a loopback port to the API server."""

import argparse
import asyncio
import contextlib
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from tests.e2e.cluster import images, isolation, node
from tests.e2e.cluster.control_plane import ControlPlane
from tests.e2e.cluster.handle import KUBECONFIG, Cluster


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tethered", action="store_true", help="end when standard input does")
    parser.add_argument("--listener", type=int, help="inside the namespaces: a socket that was opened outside them")
    options = parser.parse_args()
    isolated = options.listener is not None
    listener = socket.socket(fileno=options.listener) if isolated else socket.create_server(("127.0.0.1", 0))
    listener.set_inheritable(not isolated)
    if not isolated and node.available():
        isolation.enter(options.directory, [sys.executable, *sys.orig_argv[1:], f"--listener={listener.fileno()}"])
    if options.tethered:
        threading.Thread(target=_end_with_input, daemon=True).start()

    plane, image = _start_with_node(options.directory) if isolated else _start_without_node(options.directory)
    plane.credentials.write_kubeconfig(options.directory / KUBECONFIG, f"https://127.0.0.1:{listener.getsockname()[1]}")
    description = f"Kubernetes {plane.version()} as local processes, with {'one' if image else 'no'} node"
    Cluster(options.directory, description, image).save()
    # Orphans become this process's children, and must not linger as zombies.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    asyncio.run(_relay(listener, plane))


def _start_without_node(directory):
    plane = ControlPlane(directory, "127.0.0.1")
    plane.start_api_server()
    plane.start_controllers()
    return plane, None


def _start_with_node(directory):
    isolation.furnish()
    plane = ControlPlane(directory, isolation.NODE_ADDRESS)
    node.start_runtime(plane)
    plane.start_api_server()
    wait_for_node = node.start_kubelet(plane)
    plane.start_controllers()
    node.start_network(plane)
    wait_for_node()
    return plane, images.PYTHON


def _end_with_input():
    while os.read(0, 1024):
        pass
    os.killpg(0, signal.SIGKILL)


async def _relay(listener, plane):
    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()

    async def serve(client_reader, client_writer):
        with contextlib.closing(client_writer):
            server_reader, server_writer = await asyncio.open_connection(plane.address, plane.port)
            await asyncio.gather(copy(client_reader, server_writer), copy(server_reader, client_writer))

    server = await asyncio.start_server(serve, sock=listener)
    await server.serve_forever()


if __name__ == "__main__":
    main()
