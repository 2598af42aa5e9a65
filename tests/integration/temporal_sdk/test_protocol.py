"""What SDKs and tools rely on below the workflow: typed errors, refusals, health and reflection."""

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from temporalio.api.errordetails import v1 as details

from perdure_protocol import limits
from tests.integration.temporal_sdk.user import refused, unique
from tests.support.temporal_messages import schedule_activity

SERVICE = "temporal.api.workflowservice.v1.WorkflowService"


def start(user, **fields):
    valid = {"workflow_id": "order", "workflow_type": {"name": "order"}, "task_queue": {"name": user.queue}}
    return user.call("start_workflow_execution", **valid | {"request_id": unique()} | fields)


def first_detail(refusal, kind):
    detail = kind()
    assert refusal.value.grpc_status.details[0].Unpack(detail)
    return detail


async def test_errors_carry_temporals_typed_details(user):
    with refused("NOT_FOUND") as refusal:
        await user.client.get_workflow_handle(unique()).describe()
    first_detail(refusal, details.NotFoundFailure)

    with refused("NOT_FOUND") as refusal:
        await start(user, namespace="nowhere")
    assert first_detail(refusal, details.NamespaceNotFoundFailure).namespace == "nowhere"

    id = unique()
    first = await start(user, workflow_id=id, request_id="first")
    with refused("ALREADY_EXISTS") as refusal:
        await start(user, workflow_id=id)
    detail = first_detail(refusal, details.WorkflowExecutionAlreadyStartedFailure)
    assert (detail.run_id, detail.start_request_id) == (first.run_id, "first")


async def test_an_activity_task_has_every_timeout_even_if_it_is_zero(user):
    # Temporal's TypeScript SDK fails an activity whose task lacks one.
    await user.started(schedule_activity())
    task = await user.take_activity()
    for name in ("schedule_to_close_timeout", "start_to_close_timeout", "heartbeat_timeout"):
        assert task.HasField(name), name


BAD_STARTS = [
    ({"workflow_id": ""}, "workflow_id"),
    ({"workflow_id": "x" * (limits.NAME_BYTES + 1)}, "workflow_id"),
    ({"workflow_type": {}}, "workflow_type"),
    ({"task_queue": {}}, "task_queue"),
    ({"workflow_run_timeout": -1}, "workflow_run_timeout"),
    ({"retry_policy": {"initial_interval": 10, "maximum_interval": 1}}, "maximum_interval"),
    ({"cron_schedule": "whenever"}, "cron"),
    ({"cron_schedule": "@daily", "workflow_start_delay": 1}, "workflow_start_delay"),
    ({"priority": {"priority_key": -1}}, "priority"),
    ({"input": {"payloads": [{"data": bytes(3 * limits.MIB)}]}}, "input"),
]


async def test_a_bad_start_is_told_which_field_and_starts_nothing(user):
    for fields, cause in BAD_STARTS:
        with refused("INVALID_ARGUMENT", f"(?i){cause}"):
            await start(user, **fields)
    with refused("NOT_FOUND"):
        await user.client.get_workflow_handle("order").describe()


async def test_what_is_not_implemented_says_so(user):
    for name in ("create_workflow_rule", "get_worker_versioning_rules", "list_task_queue_partitions"):
        with refused("UNIMPLEMENTED", name.title().replace("_", "")):
            await user.call(name)


async def test_a_field_that_would_change_behaviour_is_refused_and_not_ignored(user):
    with refused("INVALID_ARGUMENT", "calls no URLs"):
        await start(user, completion_callbacks=[{"internal": {"data": b"x"}}])
    with refused("UNIMPLEMENTED", "post_reset_operations"):
        await user.call("reset_workflow_execution", workflow_execution={"workflow_id": "a"}, post_reset_operations=[{}])
    with refused("UNIMPLEMENTED", "build id"):
        await user.take_task(worker_version_capabilities={"build_id": "1", "use_versioning": True})


async def test_an_oversized_request_is_refused_in_the_words_that_stop_sdks_retrying(user):
    with refused("RESOURCE_EXHAUSTED", "^grpc: received message larger than max"):
        await start(user, input={"payloads": [{"data": bytes(limits.MESSAGE_BYTES)}]})


@pytest.mark.parametrize("token", [b"", b"\xff\xff"])
async def test_a_made_up_task_token_is_refused(user, token):
    with refused("INVALID_ARGUMENT", "token"):
        await user.call("respond_activity_task_completed", task_token=token)


async def test_a_task_token_is_no_good_in_another_namespace(user):
    await user.start()
    await user.call("register_namespace", namespace="other")
    with refused("INVALID_ARGUMENT", "namespace"):
        await user.finish(await user.take_task(), namespace="other")


async def test_health_is_reported_for_the_server_and_for_temporals_service(server):
    async with grpc.aio.insecure_channel(server.address) as channel:
        for name in ("", SERVICE):
            reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING


async def test_reflection_lists_and_describes_temporals_service(server):
    requests = [reflection_pb2.ServerReflectionRequest(list_services="")]
    requests.append(reflection_pb2.ServerReflectionRequest(file_containing_symbol=SERVICE))
    async with grpc.aio.insecure_channel(server.address) as channel:
        replies = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(requests))
        listed, described = [reply async for reply in replies]
    assert SERVICE in [service.name for service in listed.list_services_response.service]
    files = map(FileDescriptorProto.FromString, described.file_descriptor_response.file_descriptor_proto)
    methods = [method.name for file in files for service in file.service for method in service.method]
    assert "StartWorkflowExecution" in methods
