import asyncio
from datetime import timedelta

import pytest
from temporalio.api.operatorservice import v1 as operator
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.common import SearchAttributeKey
from temporalio.service import RPCError, RPCStatusCode

from perdure_cluster.registry.namespaces import Namespace, NamespaceRegistry
from perdure_cluster.store.sqlite import SqliteStore
from perdure_protocol.util.background import Background
from tests.integration.operator.frontend.workflows import CUSTOMER, QUEUE, listed, register
from tests.support.processes import eventually


async def refusal(call):
    with pytest.raises(RPCError) as caught:
        await call
    return caught.value.status


async def test_a_namespace_is_registered_updated_and_listed(client):
    service = client.workflow_service
    await service.register_namespace(api.RegisterNamespaceRequest(namespace="a/b", description="x", data={"k": "1"}))
    await service.update_namespace(
        api.UpdateNamespaceRequest(
            namespace="a/b",
            update_info={"data": {"l": "2"}},
            config={"workflow_execution_retention_ttl": timedelta(hours=1)},
        )
    )
    first = await service.list_namespaces(api.ListNamespacesRequest(page_size=1))
    second = await service.list_namespaces(api.ListNamespacesRequest(next_page_token=first.next_page_token))
    (made,), (default,) = first.namespaces, second.namespaces
    assert (made.namespace_info.description, dict(made.namespace_info.data)) == ("x", {"k": "1", "l": "2"})
    assert made.config.workflow_execution_retention_ttl.seconds == 3600
    assert default.config.workflow_execution_retention_ttl.ToTimedelta() == timedelta(days=7)
    assert not second.next_page_token
    assert await service.describe_namespace(api.DescribeNamespaceRequest(id=made.namespace_info.id)) == made


async def test_a_page_of_large_namespaces_fits_what_grpc_clients_accept(server, client):
    names = [f"large-{number:02}" for number in range(70)]
    for name in names:
        await server.host.namespaces.create(Namespace(name=name, description="x" * 64_000))

    request, found = api.ListNamespacesRequest(), []
    while not found or request.next_page_token:
        page = await client.workflow_service.list_namespaces(request)
        assert page.ByteSize() < 4 << 20
        found += [each.namespace_info.name for each in page.namespaces]
        request.next_page_token = page.next_page_token

    assert found == ["default", *names]


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"namespace": "default"}, RPCStatusCode.ALREADY_EXISTS),
        ({"namespace": ""}, RPCStatusCode.INVALID_ARGUMENT),
        ({"namespace": "n", "description": "x" * 100_000}, RPCStatusCode.INVALID_ARGUMENT),
        ({"namespace": "n", "workflow_execution_retention_period": {"seconds": -1}}, RPCStatusCode.INVALID_ARGUMENT),
        ({"namespace": "n", "is_global_namespace": True}, RPCStatusCode.UNIMPLEMENTED),
        ({"namespace": "n", "history_archival_state": "ARCHIVAL_STATE_ENABLED"}, RPCStatusCode.UNIMPLEMENTED),
    ],
)
async def test_a_bad_registration_makes_no_namespace(client, fields, status):
    service = client.workflow_service
    assert await refusal(service.register_namespace(api.RegisterNamespaceRequest(**fields))) == status
    described = service.describe_namespace(api.DescribeNamespaceRequest(namespace="n"))
    assert await refusal(described) == RPCStatusCode.NOT_FOUND


async def test_search_attributes_are_added_and_removed(client):
    async def custom():
        request = operator.ListSearchAttributesRequest(namespace="default")
        return sorted((await client.operator_service.list_search_attributes(request)).custom_attributes)

    def remove(name):
        request = operator.RemoveSearchAttributesRequest(namespace="default", search_attributes=[name])
        return client.operator_service.remove_search_attributes(request)

    await asyncio.gather(*(register(client, SearchAttributeKey.for_int(name)) for name in "ABCA"))
    assert await refusal(register(client, SearchAttributeKey.for_text("A"))) == RPCStatusCode.ALREADY_EXISTS
    assert await refusal(register(client, SearchAttributeKey.for_int("RunId"))) == RPCStatusCode.INVALID_ARGUMENT
    await remove("B")
    assert await refusal(remove("B")) == RPCStatusCode.NOT_FOUND
    assert await custom() == ["A", "C"]


async def test_namespaces_share_neither_runs_nor_attributes(server, client):
    await client.workflow_service.register_namespace(api.RegisterNamespaceRequest(namespace="default/x"))
    other = await Client.connect(server.address, namespace="default/x")
    await register(other, CUSTOMER)
    await other.start_workflow("Obedient", id="theirs", task_queue=QUEUE)
    await listed(other, "Customer IS NULL", 1)
    assert (await client.count_workflows()).count == 0
    assert await refusal(client.count_workflows("Customer IS NULL")) == RPCStatusCode.INVALID_ARGUMENT


async def test_hosts_agree_on_a_namespace_and_follow_its_changes():
    store, background = SqliteStore(None, None), Background()
    one, other = NamespaceRegistry(store, lambda: "one"), NamespaceRegistry(store, lambda: "other")
    background.spawn(other.run())
    first, second = await asyncio.gather(one.ensure("n"), other.ensure("n"))
    assert first == second
    await one.update("n", lambda namespace: namespace.retention.FromSeconds(5))
    await eventually(lambda: other.cached("n").retention.seconds == 5)
    await background.close()
    await store.close()
