import base64

import nexusrpc
import nexusrpc.handler
import pytest
from temporalio import nexus, workflow
from temporalio.api.enums.v1 import CallbackState
from temporalio.api.operatorservice import v1 as operator
from temporalio.client import Client, NexusOperationFailureError
from temporalio.exceptions import CancelledError, NexusOperationAlreadyStartedError

import perdure
from perdure_protocol.proto.nexus_pb2 import CallbackToken
from tests.integration.temporal_sdk.user import User, cause_of_failure, history, refused, unique
from tests.support.processes import eventually
from tests.support.temporal_messages import call_operation, complete_workflow, payload


@workflow.defn
class Approval:
    """A loan is granted by its second run. Anything else waits for ever."""

    @workflow.run
    async def run(self, is_first: bool) -> str:
        if is_first and workflow.info().workflow_id == "loan":
            workflow.continue_as_new(False)
        await workflow.wait_condition(lambda: workflow.info().workflow_id == "loan")
        return "granted"


@nexusrpc.handler.service_handler
class Accounts:
    @nexusrpc.handler.sync_operation
    async def greet(self, context: nexusrpc.handler.StartOperationContext, name: str) -> str:
        return f"Hello, {name}"

    @nexus.workflow_run_operation
    async def approve(self, context: nexus.WorkflowRunOperationContext, id: str) -> nexus.WorkflowHandle[str]:
        return await context.start_workflow(Approval.run, True, id=id)


@workflow.defn
class Caller:
    @workflow.run
    async def run(self, operation: str, argument: str, cancels: bool = False) -> str:
        client = workflow.create_nexus_client(service="Accounts", endpoint="bank")
        started = await client.start_operation(operation, argument, output_type=str)
        if cancels:
            started.cancel()
        return await started


def endpoint_spec(name="bank", namespace="bank", task_queue="accounts"):
    return {"name": name, "target": {"worker": {"namespace": namespace, "task_queue": task_queue}}}


async def create_endpoint(user, spec):
    request = operator.CreateNexusEndpointRequest(spec=spec)
    return (await user.client.operator_service.create_nexus_endpoint(request)).endpoint


@pytest.fixture
async def bank(server, user):
    """Another namespace, behind the endpoint of the same name. It lets `default` greet and approve."""
    await user.call("register_namespace", namespace="bank", workflow_execution_retention_period={"seconds": 86_400})
    bank = User(await Client.connect(server.address, namespace="bank"))
    await create_endpoint(user, endpoint_spec(task_queue=bank.queue))
    rule = {"namespaces": ["default"], "names": ["Accounts/greet", "Accounts/approve"], "operations": ["nexus"]}
    await perdure.Client(server.frontend, "bank").set_access_policy("callers", {"rules": [rule]})
    return bank


async def test_operations_in_another_namespace_answer_at_once_or_by_a_workflow(user, bank):
    async with user.worker(Caller), bank.worker(Approval, nexus_service_handlers=[Accounts()]):
        assert await user.run(Caller.run, "greet", "Ada") == "Hello, Ada"
        assert await user.run(Caller.run, "approve", "loan") == "granted"

        failure = await cause_of_failure(user.run(Caller.run, "approve", "mortgage", True))
        assert isinstance(failure.cause, CancelledError)


async def test_an_operation_that_no_policy_allows_fails_and_reaches_no_handler(user, bank):
    async with user.worker(Caller):
        failure = await cause_of_failure(user.run(Caller.run, "close", "Ada"))
    assert failure.cause.type == nexusrpc.HandlerErrorType.UNAUTHORIZED
    assert "Accounts/close" in failure.cause.message


async def test_only_the_callback_that_the_handler_was_given_completes_the_operation(user, bank):
    caller = await user.started(call_operation(operation="approve"))
    task = await bank.call("poll_nexus_task_queue", task_queue={"name": bank.queue})
    given = task.request.start_operation
    ((name, genuine),) = given.callback_header.items()

    async def finish_with_callback(sender, token, result, url=given.callback):
        handle = sender.client.get_workflow_handle(unique())
        await sender.call(
            "start_workflow_execution",
            workflow_id=handle.id,
            workflow_type={"name": "by-hand"},
            task_queue={"name": sender.queue},
            workflow_task_timeout=120,
            completion_callbacks=[{"nexus": {"url": url, "header": {name: token}}}],
        )
        await sender.finish(await sender.take_task(), complete_workflow(result))

        async def is_sent():
            (callback,) = (await handle.describe()).raw_description.callbacks
            return callback.state == CallbackState.CALLBACK_STATE_SUCCEEDED

        await eventually(is_sent)

    # The caller's history has all that the token says, but not its signature.
    forged = CallbackToken.FromString(base64.urlsafe_b64decode(genuine))
    forged.signature = bytes(32)
    await finish_with_callback(bank, base64.urlsafe_b64encode(forged.SerializeToString()).decode(), "forged")
    await finish_with_callback(user, genuine, "from another namespace")
    with refused("INVALID_ARGUMENT", "calls no URLs"):
        await finish_with_callback(bank, genuine, "by URL", url="http://callback.invalid/")
    assert (await history(caller)).endswith("NexusOperationScheduled")

    await finish_with_callback(bank, genuine, "genuine")
    completed = (await caller.fetch_history()).events[-1].nexus_operation_completed_event_attributes
    assert completed.result == payload("genuine")


async def test_endpoints_are_checked_listed_and_changed_by_version(user):
    service = user.client.operator_service
    first, second = [await create_endpoint(user, endpoint_spec(name, "default")) for name in ("one", "two")]
    for code, spec in (
        ("ALREADY_EXISTS", endpoint_spec("one", "default")),
        ("INVALID_ARGUMENT", endpoint_spec("a/b", "default")),
        ("FAILED_PRECONDITION", endpoint_spec(namespace="missing")),
        ("UNIMPLEMENTED", {"name": "far", "target": {"external": {"url": "http://handler.invalid/"}}}),
    ):
        with refused(code):
            await create_endpoint(user, spec)

    change = operator.UpdateNexusEndpointRequest(id=first.id, version=1, spec=endpoint_spec("one", "default", "moved"))
    moved = (await service.update_nexus_endpoint(change)).endpoint
    with refused("FAILED_PRECONDITION", "at version 2"):
        await service.update_nexus_endpoint(change)
    page = await service.list_nexus_endpoints(operator.ListNexusEndpointsRequest(page_size=1))
    rest = await service.list_nexus_endpoints(operator.ListNexusEndpointsRequest(next_page_token=page.next_page_token))
    assert (list(page.endpoints), list(rest.endpoints), rest.next_page_token) == ([moved], [second], b"")

    await service.delete_nexus_endpoint(operator.DeleteNexusEndpointRequest(id=second.id, version=1))
    with refused("NOT_FOUND"):
        await service.get_nexus_endpoint(operator.GetNexusEndpointRequest(id=second.id))


async def test_a_client_calls_operations_with_no_workflow(user, bank):
    client = user.client.create_nexus_client(service="Accounts", endpoint="bank")
    async with bank.worker(Approval, nexus_service_handlers=[Accounts()]):
        assert await client.execute_operation("approve", "loan", id="granted", result_type=str) == "granted"
        waiting = await client.start_operation("approve", "mortgage", id="waiting")
        with pytest.raises(NexusOperationAlreadyStartedError):
            await client.start_operation("approve", "another", id="waiting")
        await waiting.cancel(reason="Too slow")
        with pytest.raises(NexusOperationFailureError) as failure:
            await waiting.result()
        assert isinstance(failure.value.cause, CancelledError)
    described = await waiting.describe()
    assert (described.operation, described.status.name) == ("approve", "CANCELED")
    assert described.cancellation_info.reason == "Too slow"
    with pytest.raises(NexusOperationFailureError) as failure:
        await client.execute_operation("close", "Ada", id="denied")
    assert failure.value.cause.type == nexusrpc.HandlerErrorType.UNAUTHORIZED

    async def is_listed():
        query = "Endpoint = 'bank' AND Operation = 'approve' AND CloseTime IS NOT NULL"
        return {each.operation_id async for each in user.client.list_nexus_operations(query)} == {"granted", "waiting"}

    await eventually(is_listed)
    assert (await user.client.count_workflows()).count == (await bank.client.count_nexus_operations()).count == 0
