"""Feeds the cache from kopf's watches."""

import asyncio
import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import kopf

from perdure_model.resources.common import GROUP, VERSION
from perdure_model.resources.kinds import KINDS, ResourceKind
from perdure_operator.kube.api import Resource
from perdure_operator.kube.cache import ResourceCache
from perdure_operator.kube.cluster_api import to_resource
from perdure_protocol.util.kube_http import load_configuration

log = logging.getLogger(__name__)

_LOGIN_BACKOFF_SECONDS = 1


async def watch(kubeconfig: Path, cache: ResourceCache) -> None:
    """Runs kopf until cancelled, on its own thread and event loop, because kopf cancels every task as it stops."""
    loop = asyncio.get_running_loop()

    def notify(resource: Resource, deleted: bool) -> None:
        loop.call_soon_threadsafe(cache.remove if deleted else cache.upsert, resource)

    while True:
        stop = threading.Event()
        thread = threading.Thread(target=_run_kopf, args=(kubeconfig, notify, stop), name="kopf", daemon=True)
        thread.start()
        try:
            while thread.is_alive():
                await asyncio.sleep(2)
        finally:
            stop.set()


def _run_kopf(kubeconfig: Path, notify: Callable[[Resource, bool], None], stop: threading.Event) -> None:
    # Only `on.event`: kopf's other handlers keep their progress in the resource, at several writes each.
    async def on_event(kind: ResourceKind, event: kopf.RawEvent, **_: Any) -> None:
        if not stop.is_set():
            notify(to_resource(kind, dict(event["object"])), event["type"] == "DELETED")

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry, id="login")(partial(_log_in, kubeconfig))
    for kind in KINDS.values():
        kopf.on.event(GROUP, VERSION, kind.plural, registry=registry, id=kind.plural)(partial(on_event, kind))

    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.watching.chunk_size = 500
    # Reopens a silent watch, from its last resourceVersion.
    settings.watching.server_timeout = 50
    settings.watching.client_timeout = 60
    settings.queueing.idle_timeout = 0.1
    # Otherwise kopf kills the whole process some minutes after it has stopped.
    settings.process.ultimate_exiting_timeout = None
    logging.getLogger("kopf").setLevel(logging.WARNING)
    # Silences kopf's warning that it cannot handle OS signals on this thread.
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)
    # Without an identity kopf looks up the user's name, and a pod's user has none.
    identity: Any = "perdure"
    operator = kopf.operator(
        registry=registry, settings=settings, standalone=True, clusterwide=True, stop_flag=stop, identity=identity
    )
    try:
        asyncio.run(operator)
    except Exception as error:
        log.warning("The watches failed, and will be opened again: %r", error)


async def _log_in(kubeconfig: Path, **_: Any) -> kopf.ConnectionInfo | kopf.AiohttpSession:
    configuration = await load_configuration(kubeconfig)
    scheme, _space, token = (await configuration.get_api_key_with_prefix("BearerToken") or "").partition(" ")
    info = kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        proxy_url=configuration.proxy,
        # kubectl and the operator's other requests follow HTTPS_PROXY. By default kopf does not.
        trust_env=True,
    )
    if not configuration.tls_server_name:
        return info
    # kopf treats each session as new credentials, so a rejected token would make it log in again in a tight loop.
    await asyncio.sleep(_LOGIN_BACKOFF_SECONDS)
    return _session_for(info, configuration.tls_server_name)


def _session_for(info: kopf.ConnectionInfo, tls_server_name: str) -> kopf.AiohttpSession:
    """kopf's own sessions cannot check the server's certificate against a name other than the one in its URL."""

    async def set_server_name(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        request.server_hostname = tls_server_name
        return await send(request)

    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=info.as_ssl_context()),
        headers=info.as_http_headers(),
        proxy=info.proxy_url,
        trust_env=info.trust_env,
        middlewares=[set_server_name],
    )
    return kopf.AiohttpSession(server=info.server, aiohttp_session=session)
