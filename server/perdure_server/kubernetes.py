"""The parts of a server that need a Kubernetes API server. Importing them takes a second."""

from contextlib import AsyncExitStack
from pathlib import Path

from perdure_operator import scaling
from perdure_operator.access.gate import Gate
from perdure_operator.access.reviews import Reviews
from perdure_operator.access.task_tokens import TaskTokens
from perdure_operator.certificates.sharing import share_ca
from perdure_operator.kubernetes.connection import Connection, context_namespace
from perdure_protocol.background import Background, persist, repeat
from perdure_protocol.clock import Clock
from perdure_protocol.endpoint import Handlers
from perdure_server import http, tls
from perdure_server.host import Host
from perdure_server.settings import Settings

_SHARE_SECONDS = 3


async def attach(stack: AsyncExitStack, settings: Settings, kubeconfig: Path, host: Host, clock: Clock) -> Handlers:
    """Starts what the settings ask for, and returns Frontend as callers from outside are to reach it."""
    frontend = host.handlers["frontend"]
    connection = await Connection.open(kubeconfig)
    stack.push_async_callback(connection.close)
    background = Background()
    stack.push_async_callback(background.close)
    if settings.share_ca:
        home = context_namespace(kubeconfig)
        background.spawn(repeat(lambda: share_ca(connection, home), _SHARE_SECONDS))
    if settings.external_metrics and settings.tls:
        aggregator = scaling.Aggregator(connection)
        background.spawn(aggregator.follow())
        context = tls.https_context(tls.serving(settings.tls), lambda: aggregator.authorities)
        await http.listen(stack, scaling.external_metrics(frontend, aggregator), settings.external_metrics, context)
    if not settings.authenticate:
        return frontend
    task_tokens = await persist(lambda: TaskTokens.load(host.store))
    return Gate(frontend, Reviews(connection.request), task_tokens, host.namespaces, clock, background)
