"""The calls on Nexus endpoints, tasks and operations."""

from typing import Any

from temporalio.api.operatorservice import v1 as operator
from temporalio.api.workflowservice import v1 as api

from perdure_protocol import rbac, standalone
from perdure_protocol.endpoint import Acl, Call, Request, Response, define
from perdure_protocol.proto import nexus_pb2 as nexus
from perdure_protocol.proto.roles_pb2 import StartTaskRequest


def _standalone(
    request: type[Request], response: type[Response], permission: rbac.Permission, operations: str
) -> Call[Request, Response]:
    return define(request, response, [permission], acl=Acl("operation", operations))


def workflow_id_of(request: Any) -> str:
    """The id of the run that holds a standalone operation."""
    return standalone.OPERATION.workflow_id(request.operation_id)


# Endpoints belong to no namespace, so these need their permission in all namespaces.
CREATE_ENDPOINT = define(operator.CreateNexusEndpointRequest, operator.CreateNexusEndpointResponse, [rbac.CONFIGURE])
UPDATE_ENDPOINT = define(operator.UpdateNexusEndpointRequest, operator.UpdateNexusEndpointResponse, [rbac.CONFIGURE])
DELETE_ENDPOINT = define(operator.DeleteNexusEndpointRequest, operator.DeleteNexusEndpointResponse, [rbac.CONFIGURE])
GET_ENDPOINT = define(operator.GetNexusEndpointRequest, operator.GetNexusEndpointResponse, [rbac.READ])
LIST_ENDPOINTS = define(operator.ListNexusEndpointsRequest, operator.ListNexusEndpointsResponse, [rbac.READ])

# On standalone operations
START = _standalone(
    api.StartNexusOperationExecutionRequest, api.StartNexusOperationExecutionResponse, rbac.START, "start"
)
DESCRIBE = _standalone(
    api.DescribeNexusOperationExecutionRequest, api.DescribeNexusOperationExecutionResponse, rbac.READ, "read"
)
POLL = _standalone(api.PollNexusOperationExecutionRequest, api.PollNexusOperationExecutionResponse, rbac.READ, "read")
CANCEL = _standalone(
    api.RequestCancelNexusOperationExecutionRequest,
    api.RequestCancelNexusOperationExecutionResponse,
    rbac.CONTROL,
    "cancel",
)
TERMINATE = _standalone(
    api.TerminateNexusOperationExecutionRequest, api.TerminateNexusOperationExecutionResponse, rbac.CONTROL, "terminate"
)
DELETE = _standalone(
    api.DeleteNexusOperationExecutionRequest, api.DeleteNexusOperationExecutionResponse, rbac.DELETE, "terminate"
)
LIST = define(api.ListNexusOperationExecutionsRequest, api.ListNexusOperationExecutionsResponse, [rbac.READ])
COUNT = define(api.CountNexusOperationExecutionsRequest, api.CountNexusOperationExecutionsResponse, [rbac.READ])

# For workers
COMPLETE_TASK = define(
    api.RespondNexusTaskCompletedRequest, api.RespondNexusTaskCompletedResponse, [rbac.POLL], "task_token"
)
FAIL_TASK = define(api.RespondNexusTaskFailedRequest, api.RespondNexusTaskFailedResponse, [rbac.POLL], "task_token")

# Between roles only
START_TASK = Call("StartNexusTask", StartTaskRequest, api.PollNexusTaskQueueResponse, starts_task=True)
COMPLETE_OPERATION = define(nexus.CompleteNexusOperationRequest, nexus.CompleteNexusOperationResponse)
REPEAT_CALLBACK = define(nexus.RepeatCallbackRequest, nexus.RepeatCallbackResponse)
