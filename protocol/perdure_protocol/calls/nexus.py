"""The calls on Nexus endpoints, tasks and operations."""

from temporalio.api.operatorservice import v1 as operator
from temporalio.api.workflowservice import v1 as api

from perdure_protocol import rbac
from perdure_protocol.endpoint import Call, define
from perdure_protocol.proto import nexus_pb2 as nexus
from perdure_protocol.proto.roles_pb2 import StartTaskRequest

# Endpoints belong to no namespace, so these need their permission in all namespaces.
CREATE_ENDPOINT = define(operator.CreateNexusEndpointRequest, operator.CreateNexusEndpointResponse, [rbac.CONFIGURE])
UPDATE_ENDPOINT = define(operator.UpdateNexusEndpointRequest, operator.UpdateNexusEndpointResponse, [rbac.CONFIGURE])
DELETE_ENDPOINT = define(operator.DeleteNexusEndpointRequest, operator.DeleteNexusEndpointResponse, [rbac.CONFIGURE])
GET_ENDPOINT = define(operator.GetNexusEndpointRequest, operator.GetNexusEndpointResponse, [rbac.READ])
LIST_ENDPOINTS = define(operator.ListNexusEndpointsRequest, operator.ListNexusEndpointsResponse, [rbac.READ])

# For workers
COMPLETE_TASK = define(
    api.RespondNexusTaskCompletedRequest, api.RespondNexusTaskCompletedResponse, [rbac.POLL], "task_token"
)
FAIL_TASK = define(api.RespondNexusTaskFailedRequest, api.RespondNexusTaskFailedResponse, [rbac.POLL], "task_token")

# Between roles only
START_TASK = Call("StartNexusTask", StartTaskRequest, api.PollNexusTaskQueueResponse, starts_task=True)
COMPLETE_OPERATION = define(nexus.CompleteNexusOperationRequest, nexus.CompleteNexusOperationResponse)
REPEAT_CALLBACK = define(nexus.RepeatCallbackRequest, nexus.RepeatCallbackResponse)
