"""Sets a namespace's policies through the API, for installs without Kubernetes."""

from collections.abc import Mapping
from typing import Any

from perdure.client.connection import NamespaceConnection
from perdure_protocol.calls.admin import SET_POLICY
from perdure_protocol.errors import InvalidArgument


async def set_policy(connection: NamespaceConnection, kind: str, name: str, spec: Mapping[str, Any] | None) -> None:
    # The models take a while to import, and few clients need them.
    from perdure_model.resources.policy import SPECS, policy_request
    from perdure_model.resources.validation import InvalidResource, parse

    try:
        parsed = None if spec is None else parse(SPECS[kind], dict(spec))
    except InvalidResource as invalid:
        raise InvalidArgument(f"The {kind} {name} is invalid: {invalid}") from None
    await connection.call(SET_POLICY, policy_request(kind, connection.namespace, name, parsed))
