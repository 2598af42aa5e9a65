"""Tunnels through the HTTP proxy that the environment names. The variables are those that grpcio reads."""

import asyncio
import base64
import ipaddress
import os
import socket
from urllib.parse import SplitResult, unquote, urlsplit

_MAX_ANSWER_BYTES = 16_384


def proxy_for(host: str) -> SplitResult | None:
    url = _first_set("grpc_proxy", "https_proxy", "http_proxy")
    exceptions = _first_set("no_grpc_proxy", "no_proxy").split(",")
    if any(_covers(each.strip(), host) for each in exceptions):
        return None
    proxy = urlsplit(url)
    return proxy if proxy.scheme == "http" and proxy.hostname else None


async def open_tunnel(connected: socket.socket, proxy: SplitResult, address: str) -> None:
    """Asks the proxy at the other end of the socket for a tunnel to the address."""
    lines = [f"CONNECT {address} HTTP/1.1", f"Host: {address}"]
    if proxy.username:
        login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
        lines.append(f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}")
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(connected, "\r\n".join([*lines, "", ""]).encode())
    answer = b""
    # A byte at a time, since whatever follows the answer is the server's.
    while not answer.endswith(b"\r\n\r\n"):
        byte = await loop.sock_recv(connected, 1)
        if not byte or len(answer) > _MAX_ANSWER_BYTES:
            raise ConnectionError(f"the proxy {proxy.hostname} gave no HTTP answer")
        answer += byte
    status = answer.splitlines()[0].partition(b" ")[2].decode(errors="replace")
    if not status.startswith("2"):
        raise ConnectionError(f"the proxy {proxy.hostname} answered {status[:100]}")


def _first_set(*names: str) -> str:
    return next((os.environ[name] for name in names if name in os.environ), "")


def _covers(exception: str, host: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(exception, strict=False)
    except ValueError:
        return bool(exception) and host.lower().endswith(exception.lower())
