"""Setting a namespace's policies where there is no Kubernetes to hold them."""

from collections.abc import Mapping
from typing import Any

from perdure.client.connection import Connection
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.repair_calls import SET_POLICY


async def set_policy(connection: Connection, kind: str, name: str, spec: Mapping[str, Any] | None) -> None:
    # The models take a while to import, and few clients need them.
    from perdure_protocol.resources.checking import InvalidResource, parse
    from perdure_protocol.resources.policy import SPECS, policy_request

    try:
        parsed = None if spec is None else parse(SPECS[kind], dict(spec))
    except InvalidResource as invalid:
        raise InvalidArgument(f"The {kind} {name} is invalid: {invalid}") from None
    await connection.call(SET_POLICY, policy_request(kind, connection.namespace, name, parsed))
