"""Gives each Kubernetes namespace a workflow namespace of the same name."""

from contextlib import suppress

from perdure_protocol.calls import REGISTER_NAMESPACE
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.errors import AlreadyExists


async def register_namespace(engine: Endpoint, namespace: str) -> None:
    with suppress(AlreadyExists):
        await engine.call(REGISTER_NAMESPACE, REGISTER_NAMESPACE.request(namespace=namespace))
