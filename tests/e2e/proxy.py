"""Stands between the operator and the real API server, to count its writes and to misbehave."""

import asyncio
import json
import ssl
import threading
from base64 import b64decode, b64encode
from datetime import UTC, datetime

import aiohttp
import yaml
from aiohttp import web

from perdure_operator.certificates.authority import CertificateAuthority, Subject
from tests.support.processes import free_port


def _certify(name, file):
    """A server's TLS context for that name, and the certificate of its CA."""
    now = datetime.now(UTC)
    authority = CertificateAuthority("proxy").renewed(now)
    issued = authority.generations[0].issue(Subject(name, (name,)), now)
    file.write_bytes(issued.certificate_pem + issued.key_pem)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(file)
    return context, authority.bundle


class Proxy:
    """While it is entered, `kubeconfig` leads through it. With a name, it serves TLS under that name alone."""

    def __init__(self, upstream_kubeconfig, kubeconfig, tls_server_name=None):
        # The method and path of each request that was not a GET.
        self.writes = []
        # Watches stay open and forward nothing.
        self.silent = False
        # Requests whose body holds this are answered with an error, and counted.
        self.refusing = None
        self.refused = 0
        self.kubeconfig = kubeconfig
        self._watches = {}
        self._port = free_port()
        written = yaml.safe_load(upstream_kubeconfig.read_text())
        upstream = written["clusters"][0]["cluster"]
        self._upstream = upstream["server"]
        self._tls = ssl.create_default_context(cadata=b64decode(upstream["certificate-authority-data"]).decode())
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        written["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self._port}"}
        self._serving_tls = None
        if tls_server_name:
            self._serving_tls, authority = _certify(tls_server_name, kubeconfig.with_suffix(".pem"))
            written["clusters"][0]["cluster"] = {
                "server": f"https://127.0.0.1:{self._port}",
                "tls-server-name": tls_server_name,
                "certificate-authority-data": b64encode(authority).decode(),
            }
        self._authorization = f"Bearer {written['users'][0]['user']['token']}"
        kubeconfig.write_text(yaml.safe_dump(written))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._call(self._start())
        return self

    def __exit__(self, *_):
        self._call(self._runner.cleanup())
        self._call(self._session.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def is_watching(self, plural):
        return plural in self._watches

    def announce(self, resource):
        """Sends the operator a watch event that the API server did not."""
        line = json.dumps({"type": "MODIFIED", "object": resource}).encode() + b"\n"
        self._call(self._watches[f"{resource['kind'].lower()}s"].write(line))

    def _call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    async def _start(self):
        connector = aiohttp.TCPConnector(ssl=self._tls)
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=1 << 22
        )
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self._forward)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port, ssl_context=self._serving_tls).start()

    async def _forward(self, request):
        if self.refusing and self.refusing in await request.text():
            self.refused += 1
            return web.Response(status=503)
        if request.method != "GET":
            self.writes.append((request.method, request.path))
        headers = {
            "Authorization": self._authorization,
            "Content-Type": request.headers.get("Content-Type", "application/json"),
        }
        url = self._upstream + request.raw_path
        async with self._session.request(
            request.method, url, headers=headers, data=await request.read() or None
        ) as answer:
            if "watch" not in request.query:
                return web.Response(status=answer.status, body=await answer.read(), content_type=answer.content_type)
            response = web.StreamResponse(status=answer.status)
            await response.prepare(request)
            plural = request.path.rpartition("/")[2]
            self._watches[plural] = response
            try:
                async for line in answer.content:
                    if not self.silent:
                        await response.write(line)
            finally:
                if self._watches[plural] is response:
                    del self._watches[plural]
            return response
