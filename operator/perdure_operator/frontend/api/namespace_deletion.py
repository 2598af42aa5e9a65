"""Marks a namespace as being deleted. History removes what it holds."""

from temporalio.api.operatorservice.v1 import DeleteNamespaceRequest, DeleteNamespaceResponse

from perdure_cluster.registry.endpoints import EndpointRegistry
from perdure_cluster.registry.namespaces import Namespace, NamespaceRegistry
from perdure_cluster.registry.policies import PolicyRegistry
from perdure_cluster.store.interface import StoreFull
from perdure_operator.frontend.api.definitions import DefinitionRegistry
from perdure_operator.frontend.api.policies import TASK_QUEUE_POLICY
from perdure_protocol import calls
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import FailedPrecondition, InvalidArgument, NotFound
from perdure_protocol.names import DEFAULT_NAMESPACE

_MAX_NAMES_SHOWN = 10


class NamespaceDeletionCall:
    def __init__(
        self,
        namespaces: NamespaceRegistry,
        policies: PolicyRegistry,
        definitions: DefinitionRegistry,
        endpoints: EndpointRegistry,
    ) -> None:
        self._namespaces = namespaces
        self._policies = policies
        self._definitions = definitions
        self._endpoints = endpoints

    def register(self, handlers: Handlers) -> None:
        handlers.add(calls.DELETE_NAMESPACE, self._delete)

    async def _delete(self, request: DeleteNamespaceRequest) -> DeleteNamespaceResponse:
        namespace = await self._find(request)
        if namespace.name == DEFAULT_NAMESPACE:
            raise FailedPrecondition(f"The namespace {DEFAULT_NAMESPACE} always exists, and cannot be deleted.")
        if not namespace.deleting:
            await self._check_unused(namespace.name)
            try:
                await self._namespaces.begin_deletion(namespace)
            except StoreFull as error:
                raise StoreFull(
                    f"The store is too full to mark namespace {namespace.name} as being deleted. Make room with "
                    f"`perdure purge --force`, or raise the store's quota, and then delete it again. {error.message}"
                ) from None
        return DeleteNamespaceResponse(deleted_namespace=namespace.name)

    async def _find(self, request: DeleteNamespaceRequest) -> Namespace:
        """With both a name and an id, a request that is sent again cannot reach a new namespace of that name."""
        id = request.namespace_id
        if request.namespace:
            found = await self._namespaces.stored(request.namespace)
        elif id:
            every = [*await self._namespaces.all(), *self._namespaces.being_deleted]
            found = next((each for each in every if each.id == id), None)
        else:
            raise InvalidArgument("Give the namespace's name or its id.")
        if found is None or id not in ("", found.id):
            raise NotFound(f"Namespace {request.namespace or id[:100]} is not found.")
        return found

    async def _check_unused(self, name: str) -> None:
        """These take other permissions to remove, or stand for Kubernetes resources that would outlive them."""
        policies, endpoints = await self._policies.documents.list(name), await self._endpoints.documents.list()
        obstacles = {
            "policies": [each.name for each in policies if each.name != TASK_QUEUE_POLICY],
            "WorkflowDefinitions": await self._definitions.names_in(name),
            "Nexus endpoints": [each.spec.name for each in endpoints if each.spec.target.worker.namespace == name],
        }
        for kind, names in obstacles.items():
            if names:
                listed = ", ".join(names[:_MAX_NAMES_SHOWN])
                raise FailedPrecondition(f"Namespace {name} has {kind}, which must be deleted first: {listed}.")
