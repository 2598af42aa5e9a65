"""Serves Temporal's unary gRPC services, with the same handlers as the stream."""

import asyncio
from urllib.parse import quote

import grpc
from temporalio.api.operatorservice.v1 import service_pb2 as operator_service
from temporalio.api.workflowservice.v1 import service_pb2 as workflow_service

from perdure_operator.frontend.sdks import Sdk, calling_sdk
from perdure_protocol import limits
from perdure_protocol.endpoint import Handlers, caller, deadline
from perdure_protocol.errors import CallError, ResourceExhausted
from perdure_protocol.stream.server import caller_of

SERVICES = (
    workflow_service.DESCRIPTOR.services_by_name["WorkflowService"],
    operator_service.DESCRIPTOR.services_by_name["OperatorService"],
)

# A trailer past gRPC's limit would turn the refusal into a broken stream.
_MAX_ERROR_TEXT_LENGTH = 2000
_MAX_STATUS_BYTES = 4000


def unary_services(handlers: Handlers, identify_caller: bool) -> list[grpc.GenericRpcHandler]:
    return [
        grpc.method_handlers_generic_handler(
            service.full_name,
            {method.name: _method(handlers, method.name, identify_caller) for method in service.methods},
        )
        for service in SERVICES
    ]


def _method(handlers: Handlers, name: str, identify_caller: bool) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def serve(body: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes:
        if identify_caller:
            caller.set(caller_of(context))
        headers = dict(context.invocation_metadata() or ())
        calling_sdk.set(Sdk(str(headers.get("client-name", "")), str(headers.get("client-version", ""))))
        left = context.time_remaining()
        deadline.set(None if left is None else asyncio.get_running_loop().time() + left)
        try:
            if len(body) > limits.MESSAGE_BYTES:
                # Temporal's SDKs stop retrying only on these words.
                raise ResourceExhausted(
                    f"grpc: received message larger than max ({len(body)} vs. {limits.MESSAGE_BYTES})"
                )
            return await handlers.answer(name, body)
        except CallError as error:
            status = error.to_status()
            status.message = _shortened(status.message)
            if status.ByteSize() > _MAX_STATUS_BYTES:
                for detail in status.details:
                    detail.value = b""
            await context.abort(error.code, status.message, (("grpc-status-details-bin", status.SerializeToString()),))

    return grpc.unary_unary_rpc_method_handler(serve)


def _shortened(message: str) -> str:
    """The trailer is percent-encoded, so one character may take twelve bytes of it."""
    message = message[:_MAX_ERROR_TEXT_LENGTH]
    while len(quote(message, safe=" ")) > _MAX_ERROR_TEXT_LENGTH:
        message = message[: len(message) * 3 // 4]
    return message
