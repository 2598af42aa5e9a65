"""Temporal's gRPC services, whose calls are all unary."""

import contextvars
from functools import lru_cache, partial

from temporalio.api.operatorservice.v1 import service_pb2 as operator_service
from temporalio.api.workflowservice.v1 import service_pb2 as workflow_service

from perdure_operator.frontend.sdks import Sdk, calling_sdk
from perdure_protocol.endpoint import Handlers, caller, deadline
from perdure_protocol.errors import CallError, Unavailable
from perdure_protocol.transport.server import Metadata, Method, ServerConnection, UnaryStream
from perdure_protocol.util.promise import Promise

SERVICES = (
    workflow_service.DESCRIPTOR.services_by_name["WorkflowService"],
    operator_service.DESCRIPTOR.services_by_name["OperatorService"],
)


def unary_services(handlers: Handlers, identify_caller: bool) -> dict[bytes, Method]:
    return {
        f"/{service.full_name}/{method.name}".encode(): partial(_TemporalCall, handlers, method.name, identify_caller)
        for service in SERVICES
        for method in service.methods
    }


class _TemporalCall(UnaryStream):
    __slots__ = ("_handlers", "_identify_caller", "_name", "_reply")

    def __init__(
        self,
        handlers: Handlers,
        name: str,
        identify_caller: bool,
        connection: ServerConnection,
        id: int,
        metadata: Metadata,
    ) -> None:
        super().__init__(connection, id, metadata)
        self._handlers = handlers
        self._name = name
        self._identify_caller = identify_caller
        self._reply: Promise[bytes] | None = None

    def request_received(self, request: bytes) -> None:
        self._reply = contextvars.Context().run(self._answer, request)
        self._reply.then(self.reply, self._failed)

    def closed(self, reason: str) -> None:
        if self._reply:
            self._reply.cancel()

    def _answer(self, request: bytes) -> Promise[bytes]:
        if self._identify_caller:
            caller.set(self.caller())
        calling_sdk.set(_sdk(self.metadata.get(b"client-name", b""), self.metadata.get(b"client-version", b"")))
        deadline.set(self.deadline)
        return self._handlers.answer(self._name, request)

    def _failed(self, error: BaseException) -> None:
        if self.is_open:
            self.finish(error if isinstance(error, CallError) else Unavailable("The server gave up the call."))


@lru_cache(maxsize=64)
def _sdk(name: bytes, version: bytes) -> Sdk:
    return Sdk(name.decode(errors="replace"), version.decode(errors="replace"))
