"""Every call that a role serves. Those on schedules, batches and a few other subjects are in the submodules.

To add an API call, `define` it here with its permissions, its routing field and its `Acl` (see `endpoint.Call`).
Frontend forwards to History each call with a routing field that is defined here, in `admin` or in `schedules`, so bind
its handler in `perdure_controller/service.py`. For any other, register a handler in `perdure_operator/frontend/api/`.
"""

from temporalio.api.operatorservice import v1 as operator
from temporalio.api.workflowservice import v1 as api

from perdure_protocol import rbac
from perdure_protocol.endpoint import Acl, Call, Request, Response, define
from perdure_protocol.proto import items_pb2 as items
from perdure_protocol.proto import namespace_pb2 as namespace
from perdure_protocol.proto import repair_pb2 as repair
from perdure_protocol.proto import roles_pb2 as roles
from perdure_protocol.proto import worker_pb2 as worker


def _on_run(
    request: type[Request], response: type[Response], permission: rbac.Permission, operations: str
) -> Call[Request, Response]:
    """Defines a call on one existing run, which the request names in one of Temporal's three usual ways."""
    fields = request.DESCRIPTOR.fields_by_name
    routes = [f"{name}.workflow_id" for name in ("workflow_execution", "execution") if name in fields]
    return define(request, response, [permission], routes[0] if routes else "workflow_id", Acl("run", operations))


# Temporal's API, for clients
GET_SYSTEM_INFO = define(api.GetSystemInfoRequest, api.GetSystemInfoResponse, [])
GET_CLUSTER_INFO = define(api.GetClusterInfoRequest, api.GetClusterInfoResponse, [])
DESCRIBE_NAMESPACE = define(api.DescribeNamespaceRequest, api.DescribeNamespaceResponse, [rbac.READ])
REGISTER_NAMESPACE = define(api.RegisterNamespaceRequest, api.RegisterNamespaceResponse, [rbac.CONFIGURE])
UPDATE_NAMESPACE = define(api.UpdateNamespaceRequest, api.UpdateNamespaceResponse, [rbac.CONFIGURE])
DELETE_NAMESPACE = define(
    operator.DeleteNamespaceRequest,
    operator.DeleteNamespaceResponse,
    [rbac.CONFIGURE, rbac.DELETE, rbac.DELETE_SCHEDULES],
)
ADD_SEARCH_ATTRIBUTES = define(
    operator.AddSearchAttributesRequest, operator.AddSearchAttributesResponse, [rbac.CONFIGURE]
)
REMOVE_SEARCH_ATTRIBUTES = define(
    operator.RemoveSearchAttributesRequest, operator.RemoveSearchAttributesResponse, [rbac.CONFIGURE]
)
LIST_SEARCH_ATTRIBUTES = define(
    operator.ListSearchAttributesRequest, operator.ListSearchAttributesResponse, [rbac.READ]
)
START = define(
    api.StartWorkflowExecutionRequest, api.StartWorkflowExecutionResponse, [rbac.START], "workflow_id", Acl("start")
)
SIGNAL = _on_run(api.SignalWorkflowExecutionRequest, api.SignalWorkflowExecutionResponse, rbac.SIGNAL, "signal")
SIGNAL_WITH_START = define(
    api.SignalWithStartWorkflowExecutionRequest,
    api.SignalWithStartWorkflowExecutionResponse,
    [rbac.START, rbac.SIGNAL],
    "workflow_id",
    Acl("start", "signal"),
)
QUERY = _on_run(api.QueryWorkflowRequest, api.QueryWorkflowResponse, rbac.READ, "query")
UPDATE = _on_run(api.UpdateWorkflowExecutionRequest, api.UpdateWorkflowExecutionResponse, rbac.SIGNAL, "update")
POLL_UPDATE = define(
    api.PollWorkflowExecutionUpdateRequest,
    api.PollWorkflowExecutionUpdateResponse,
    [rbac.READ],
    "update_ref.workflow_execution.workflow_id",
    Acl("run", "update"),
)
UPDATE_WITH_START = define(
    api.ExecuteMultiOperationRequest,
    api.ExecuteMultiOperationResponse,
    [rbac.START, rbac.SIGNAL],
    acl=Acl("start", "update"),
)
CANCEL = _on_run(
    api.RequestCancelWorkflowExecutionRequest, api.RequestCancelWorkflowExecutionResponse, rbac.CONTROL, "cancel"
)
TERMINATE = _on_run(
    api.TerminateWorkflowExecutionRequest, api.TerminateWorkflowExecutionResponse, rbac.CONTROL, "terminate"
)
PAUSE = _on_run(api.PauseWorkflowExecutionRequest, api.PauseWorkflowExecutionResponse, rbac.CONTROL, "update")
UNPAUSE = _on_run(api.UnpauseWorkflowExecutionRequest, api.UnpauseWorkflowExecutionResponse, rbac.CONTROL, "update")
RESET = _on_run(api.ResetWorkflowExecutionRequest, api.ResetWorkflowExecutionResponse, rbac.CONTROL, "terminate start")
UPDATE_OPTIONS = _on_run(
    api.UpdateWorkflowExecutionOptionsRequest, api.UpdateWorkflowExecutionOptionsResponse, rbac.CONTROL, "update"
)
DELETE = _on_run(api.DeleteWorkflowExecutionRequest, api.DeleteWorkflowExecutionResponse, rbac.DELETE, "terminate")
DESCRIBE = _on_run(api.DescribeWorkflowExecutionRequest, api.DescribeWorkflowExecutionResponse, rbac.READ, "read")
GET_HISTORY = _on_run(
    api.GetWorkflowExecutionHistoryRequest, api.GetWorkflowExecutionHistoryResponse, rbac.READ, "read"
)
GET_HISTORY_REVERSE = _on_run(
    api.GetWorkflowExecutionHistoryReverseRequest, api.GetWorkflowExecutionHistoryReverseResponse, rbac.READ, "read"
)
LIST_NAMESPACES = define(api.ListNamespacesRequest, api.ListNamespacesResponse, [rbac.READ])
LIST = define(api.ListWorkflowExecutionsRequest, api.ListWorkflowExecutionsResponse, [rbac.READ])
LIST_OPEN = define(api.ListOpenWorkflowExecutionsRequest, api.ListOpenWorkflowExecutionsResponse, [rbac.READ])
LIST_CLOSED = define(api.ListClosedWorkflowExecutionsRequest, api.ListClosedWorkflowExecutionsResponse, [rbac.READ])
LIST_ARCHIVED = define(
    api.ListArchivedWorkflowExecutionsRequest, api.ListArchivedWorkflowExecutionsResponse, [rbac.READ]
)
COUNT = define(api.CountWorkflowExecutionsRequest, api.CountWorkflowExecutionsResponse, [rbac.READ])
DESCRIBE_TASK_QUEUE = define(api.DescribeTaskQueueRequest, api.DescribeTaskQueueResponse, [rbac.READ])
UPDATE_TASK_QUEUE_CONFIG = define(api.UpdateTaskQueueConfigRequest, api.UpdateTaskQueueConfigResponse, [rbac.CONFIGURE])
LIST_DEPLOYMENTS = define(api.ListWorkerDeploymentsRequest, api.ListWorkerDeploymentsResponse, [rbac.READ])
CREATE_DEPLOYMENT = define(api.CreateWorkerDeploymentRequest, api.CreateWorkerDeploymentResponse, [rbac.CONFIGURE])
CREATE_DEPLOYMENT_VERSION = define(
    api.CreateWorkerDeploymentVersionRequest, api.CreateWorkerDeploymentVersionResponse, [rbac.CONFIGURE]
)
DELETE_DEPLOYMENT = define(api.DeleteWorkerDeploymentRequest, api.DeleteWorkerDeploymentResponse, [rbac.CONFIGURE])
DELETE_DEPLOYMENT_VERSION = define(
    api.DeleteWorkerDeploymentVersionRequest, api.DeleteWorkerDeploymentVersionResponse, [rbac.CONFIGURE]
)
DESCRIBE_DEPLOYMENT = define(api.DescribeWorkerDeploymentRequest, api.DescribeWorkerDeploymentResponse, [rbac.READ])
DESCRIBE_DEPLOYMENT_VERSION = define(
    api.DescribeWorkerDeploymentVersionRequest, api.DescribeWorkerDeploymentVersionResponse, [rbac.READ]
)
SET_CURRENT_VERSION = define(
    api.SetWorkerDeploymentCurrentVersionRequest, api.SetWorkerDeploymentCurrentVersionResponse, [rbac.CONFIGURE]
)
SET_RAMPING_VERSION = define(
    api.SetWorkerDeploymentRampingVersionRequest, api.SetWorkerDeploymentRampingVersionResponse, [rbac.CONFIGURE]
)

# Temporal's API, for workers
POLL_WORKFLOW_TASK = define(api.PollWorkflowTaskQueueRequest, api.PollWorkflowTaskQueueResponse, [rbac.POLL])
COMPLETE_WORKFLOW_TASK = define(
    api.RespondWorkflowTaskCompletedRequest,
    api.RespondWorkflowTaskCompletedResponse,
    [rbac.POLL],
    "task_token",
    starts_task=True,
)
FAIL_WORKFLOW_TASK = define(
    api.RespondWorkflowTaskFailedRequest, api.RespondWorkflowTaskFailedResponse, [rbac.POLL], "task_token"
)
ANSWER_QUERY = define(
    api.RespondQueryTaskCompletedRequest, api.RespondQueryTaskCompletedResponse, [rbac.POLL], "task_token"
)
RESET_STICKY = define(
    api.ResetStickyTaskQueueRequest, api.ResetStickyTaskQueueResponse, [rbac.POLL], "execution.workflow_id"
)
POLL_ACTIVITY_TASK = define(api.PollActivityTaskQueueRequest, api.PollActivityTaskQueueResponse, [rbac.POLL])
HEARTBEAT = define(
    api.RecordActivityTaskHeartbeatRequest, api.RecordActivityTaskHeartbeatResponse, [rbac.POLL], "task_token"
)
COMPLETE_ACTIVITY = define(
    api.RespondActivityTaskCompletedRequest, api.RespondActivityTaskCompletedResponse, [rbac.POLL], "task_token"
)
FAIL_ACTIVITY = define(
    api.RespondActivityTaskFailedRequest, api.RespondActivityTaskFailedResponse, [rbac.POLL], "task_token"
)
CONFIRM_ACTIVITY_CANCELED = define(
    api.RespondActivityTaskCanceledRequest, api.RespondActivityTaskCanceledResponse, [rbac.POLL], "task_token"
)
HEARTBEAT_BY_ID = define(
    api.RecordActivityTaskHeartbeatByIdRequest, api.RecordActivityTaskHeartbeatByIdResponse, [rbac.POLL]
)
COMPLETE_ACTIVITY_BY_ID = define(
    api.RespondActivityTaskCompletedByIdRequest, api.RespondActivityTaskCompletedByIdResponse, [rbac.POLL]
)
FAIL_ACTIVITY_BY_ID = define(
    api.RespondActivityTaskFailedByIdRequest, api.RespondActivityTaskFailedByIdResponse, [rbac.POLL]
)
CONFIRM_ACTIVITY_CANCELED_BY_ID = define(
    api.RespondActivityTaskCanceledByIdRequest, api.RespondActivityTaskCanceledByIdResponse, [rbac.POLL]
)
POLL_NEXUS_TASK = define(api.PollNexusTaskQueueRequest, api.PollNexusTaskQueueResponse, [rbac.POLL])
SHUTDOWN_WORKER = define(api.ShutdownWorkerRequest, api.ShutdownWorkerResponse, [rbac.POLL])

# Perdure's own, on the stream only
COMPLETE_AND_CONTINUE = Call(
    "Advance", worker.CompleteAndContinueRequest, worker.CompleteAndContinueResponse, [rbac.POLL], starts_task=True
)
EXECUTE = Call(
    "Execute",
    api.StartWorkflowExecutionRequest,
    worker.ExecuteResponse,
    [rbac.READ, rbac.START],
    "workflow_id",
    Acl("start"),
)
KEEP_ALIVE = Call("Attend", worker.KeepAliveRequest, worker.KeepAliveResponse, [rbac.POLL])
RECLAIM_TASK = define(worker.ReclaimTaskRequest, worker.ReclaimTaskResponse, [rbac.POLL], "task_token")
RELEASE_TASK = define(worker.ReleaseTaskRequest, worker.ReleaseTaskResponse, [rbac.POLL], "task_token")
WATCH_RUN = _on_run(worker.WatchRunRequest, worker.RunStatus, rbac.READ, "read")
PUBLISH_ITEMS = define(items.PublishItemsRequest, items.PublishItemsResponse, [rbac.POLL], "task_token")
READ_ITEMS = _on_run(items.ReadItemsRequest, items.ReadItemsResponse, rbac.READ, "read")
GET_DEMAND = define(repair.GetDemandRequest, repair.GetDemandResponse, [rbac.READ])
LIST_TASK_QUEUES = define(repair.ListTaskQueuesRequest, repair.ListTaskQueuesResponse, [rbac.READ])
LIST_UNREAD_RUNS = define(
    repair.ListUnreadRunsRequest, repair.ListUnreadRunsResponse, [rbac.READ], acl=Acl("sweep", "read")
)

# Between roles only
GRANT_PERMIT = Call("Admit", roles.GrantPermitRequest, roles.GrantPermitResponse)
APPLY_RETENTION = Call("RetireRun", roles.ApplyRetentionRequest, roles.ApplyRetentionResponse)
REMOVE_FROM_NAMESPACE = define(namespace.RemoveFromNamespaceRequest, namespace.RemoveFromNamespaceResponse)
LIST_CACHED_WORKFLOWS = define(namespace.ListCachedWorkflowsRequest, namespace.ListCachedWorkflowsResponse)
LIST_ARCHIVED_RUNS = define(repair.ListArchivedRunsRequest, api.ListArchivedWorkflowExecutionsResponse)
OFFER_TASKS = define(roles.OfferTasksRequest, roles.OfferTasksResponse)
START_WORKFLOW_TASK = Call(
    "StartWorkflowTask", roles.StartTaskRequest, api.PollWorkflowTaskQueueResponse, starts_task=True
)
START_ACTIVITY_TASK = Call(
    "StartActivityTask", roles.StartTaskRequest, api.PollActivityTaskQueueResponse, starts_task=True
)
LIST_BACKLOG = define(roles.ListBacklogRequest, roles.ListBacklogResponse)
REPORT_SESSIONS = define(roles.ReportSessionsRequest, roles.ReportSessionsResponse)
START_CHILD = define(roles.StartChildRequest, api.StartWorkflowExecutionResponse)
DELIVER = define(roles.DeliverRequest, roles.DeliverResponse)
REPORT_CHILD_CLOSED = define(roles.ReportChildClosedRequest, roles.ReportChildClosedResponse)
VERIFY_CHILD_COMPLETION = Call("AskAfterChild", roles.VerifyChildCompletionRequest, roles.VerifyChildCompletionResponse)
DESCRIBE_PARTITION = Call("DescribePartition", roles.Partition, api.DescribeTaskQueueResponse)
GET_LAST_POLL = Call("GetLastPoll", roles.Partition, roles.LastPoll)
