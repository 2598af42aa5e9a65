"""The calls that create, change, delete and list Nexus endpoints."""

import re

from temporalio.api.nexus.v1 import EndpointSpec
from temporalio.api.operatorservice import v1 as operator

from perdure_cluster.registry.endpoints import EndpointRegistry
from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_operator.frontend.paging import PAGE_BYTES, page_size
from perdure_protocol.calls import nexus
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import FailedPrecondition, InvalidArgument, NotFound, Unimplemented
from perdure_protocol.util.clock import Clock
from perdure_protocol.validation import check_name

_NAME = re.compile(r"[a-zA-Z][-a-zA-Z0-9]{0,198}[a-zA-Z0-9]")
_MAX_SPEC_BYTES = 24 << 10


class EndpointCalls:
    def __init__(self, endpoints: EndpointRegistry, namespaces: NamespaceRegistry, clock: Clock) -> None:
        self._endpoints = endpoints
        self._namespaces = namespaces
        self._clock = clock

    def register(self, handlers: Handlers) -> None:
        handlers.add(nexus.CREATE_ENDPOINT, self._create)
        handlers.add(nexus.UPDATE_ENDPOINT, self._update)
        handlers.add(nexus.DELETE_ENDPOINT, self._delete)
        handlers.add(nexus.GET_ENDPOINT, self._get)
        handlers.add(nexus.LIST_ENDPOINTS, self._list)

    async def _create(self, request: operator.CreateNexusEndpointRequest) -> operator.CreateNexusEndpointResponse:
        await self._check(request.spec)
        endpoint = await self._endpoints.create(request.spec, self._clock.now())
        return operator.CreateNexusEndpointResponse(endpoint=endpoint)

    async def _update(self, request: operator.UpdateNexusEndpointRequest) -> operator.UpdateNexusEndpointResponse:
        await self._check(request.spec)
        endpoint = await self._endpoints.update(request.id, request.version, request.spec, self._clock.now())
        return operator.UpdateNexusEndpointResponse(endpoint=endpoint)

    async def _delete(self, request: operator.DeleteNexusEndpointRequest) -> operator.DeleteNexusEndpointResponse:
        await self._endpoints.delete(request.id, request.version)
        return operator.DeleteNexusEndpointResponse()

    async def _get(self, request: operator.GetNexusEndpointRequest) -> operator.GetNexusEndpointResponse:
        return operator.GetNexusEndpointResponse(endpoint=await self._endpoints.by_id(request.id))

    async def _list(self, request: operator.ListNexusEndpointsRequest) -> operator.ListNexusEndpointsResponse:
        """A page token is the last name on its page."""
        response = operator.ListNexusEndpointsResponse()
        room = min(page_size(request.page_size), PAGE_BYTES // _MAX_SPEC_BYTES)
        for endpoint in await self._endpoints.documents.list():
            name = endpoint.spec.name
            if request.name in ("", name) and name.encode() > request.next_page_token:
                if len(response.endpoints) == room:
                    response.next_page_token = response.endpoints[-1].spec.name.encode()
                    break
                response.endpoints.append(endpoint)
        return response

    async def _check(self, spec: EndpointSpec) -> None:
        if not _NAME.fullmatch(spec.name):
            raise InvalidArgument(
                "A Nexus endpoint's name has 2 to 200 letters, digits and hyphens. "
                "It begins with a letter, and does not end with a hyphen."
            )
        if spec.target.HasField("external"):
            raise Unimplemented("Perdure calls no URLs, so a Nexus endpoint must lead to a namespace and a task queue.")
        target = spec.target.worker
        check_name("The target namespace", target.namespace)
        check_name("The target task queue", target.task_queue)
        if spec.ByteSize() > _MAX_SPEC_BYTES:
            raise InvalidArgument(f"A Nexus endpoint, with its description, must fit in {_MAX_SPEC_BYTES} bytes.")
        try:
            await self._namespaces.refresh(target.namespace)
        except NotFound:
            raise FailedPrecondition(f"The target namespace {target.namespace} does not exist.") from None
