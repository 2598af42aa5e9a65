"""Workflows for Temporal's worker, and ways to wait on lists of them."""

from temporalio import workflow
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.common import SearchAttributeKey
from temporalio.exceptions import ApplicationError

from tests.support.processes import eventually

QUEUE = "api"
CUSTOMER = SearchAttributeKey.for_keyword("Customer")


@workflow.defn
class Obedient:
    """Waits to be told what to do."""

    def __init__(self):
        self.orders = []

    @workflow.run
    async def run(self):
        await workflow.wait_condition(lambda: {"finish", "fail", "continue"} & set(self.orders))
        if "fail" in self.orders:
            raise ApplicationError("as ordered")
        if "continue" in self.orders:
            workflow.continue_as_new()
        return self.orders

    @workflow.signal
    def order(self, order):
        self.orders.append(order)

    @workflow.signal
    def serve(self, customer):
        workflow.upsert_search_attributes([CUSTOMER.value_set(customer) if customer else CUSTOMER.value_unset()])


@workflow.defn
class Growing:
    @workflow.run
    async def run(self, more):
        return (workflow.get_last_completion_result(str) or "") + "x" * more


WORKFLOWS = [Obedient, Growing]


async def register(client, *keys):
    kinds = {key.name: int(key.indexed_value_type) for key in keys}
    await client.operator_service.add_search_attributes(
        AddSearchAttributesRequest(namespace=client.namespace, search_attributes=kinds)
    )


async def listed(client, query, count):
    """The runs that match, once there are that many."""

    async def found():
        runs = [run async for run in client.list_workflows(query)]
        return [runs] if len(runs) == count else None

    return (await eventually(found, what=f"{count} runs with {query!r}"))[0]
