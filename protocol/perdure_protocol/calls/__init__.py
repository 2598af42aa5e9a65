"""The calls on runs and task queues. Frontend serves most by passing them to History or Matching."""

from temporalio.api.workflowservice import v1 as api

from perdure_protocol.endpoint import Call, define
from perdure_protocol.proto import repair_pb2 as repair
from perdure_protocol.proto import roles_pb2 as roles
from perdure_protocol.proto import worker_pb2 as worker

# Temporal's API, for clients
GET_SYSTEM_INFO = define(api.GetSystemInfoRequest, api.GetSystemInfoResponse)
DESCRIBE_NAMESPACE = define(api.DescribeNamespaceRequest, api.DescribeNamespaceResponse)
REGISTER_NAMESPACE = define(api.RegisterNamespaceRequest, api.RegisterNamespaceResponse)
START = define(api.StartWorkflowExecutionRequest, api.StartWorkflowExecutionResponse)
SIGNAL = define(api.SignalWorkflowExecutionRequest, api.SignalWorkflowExecutionResponse)
SIGNAL_WITH_START = define(api.SignalWithStartWorkflowExecutionRequest, api.SignalWithStartWorkflowExecutionResponse)
QUERY = define(api.QueryWorkflowRequest, api.QueryWorkflowResponse)
UPDATE = define(api.UpdateWorkflowExecutionRequest, api.UpdateWorkflowExecutionResponse)
POLL_UPDATE = define(api.PollWorkflowExecutionUpdateRequest, api.PollWorkflowExecutionUpdateResponse)
UPDATE_WITH_START = define(api.ExecuteMultiOperationRequest, api.ExecuteMultiOperationResponse)
CANCEL = define(api.RequestCancelWorkflowExecutionRequest, api.RequestCancelWorkflowExecutionResponse)
TERMINATE = define(api.TerminateWorkflowExecutionRequest, api.TerminateWorkflowExecutionResponse)
PAUSE = define(api.PauseWorkflowExecutionRequest, api.PauseWorkflowExecutionResponse)
UNPAUSE = define(api.UnpauseWorkflowExecutionRequest, api.UnpauseWorkflowExecutionResponse)
RESET = define(api.ResetWorkflowExecutionRequest, api.ResetWorkflowExecutionResponse)
UPDATE_OPTIONS = define(api.UpdateWorkflowExecutionOptionsRequest, api.UpdateWorkflowExecutionOptionsResponse)
DELETE = define(api.DeleteWorkflowExecutionRequest, api.DeleteWorkflowExecutionResponse)
DESCRIBE = define(api.DescribeWorkflowExecutionRequest, api.DescribeWorkflowExecutionResponse)
GET_HISTORY = define(api.GetWorkflowExecutionHistoryRequest, api.GetWorkflowExecutionHistoryResponse)
GET_HISTORY_REVERSE = define(
    api.GetWorkflowExecutionHistoryReverseRequest, api.GetWorkflowExecutionHistoryReverseResponse
)
LIST_NAMESPACES = define(api.ListNamespacesRequest, api.ListNamespacesResponse)
LIST = define(api.ListWorkflowExecutionsRequest, api.ListWorkflowExecutionsResponse)
COUNT = define(api.CountWorkflowExecutionsRequest, api.CountWorkflowExecutionsResponse)
DESCRIBE_TASK_QUEUE = define(api.DescribeTaskQueueRequest, api.DescribeTaskQueueResponse)
DESCRIBE_DEPLOYMENT = define(api.DescribeWorkerDeploymentRequest, api.DescribeWorkerDeploymentResponse)
DESCRIBE_DEPLOYMENT_VERSION = define(
    api.DescribeWorkerDeploymentVersionRequest, api.DescribeWorkerDeploymentVersionResponse
)
SET_CURRENT_VERSION = define(
    api.SetWorkerDeploymentCurrentVersionRequest, api.SetWorkerDeploymentCurrentVersionResponse
)
SET_RAMPING_VERSION = define(
    api.SetWorkerDeploymentRampingVersionRequest, api.SetWorkerDeploymentRampingVersionResponse
)

# Temporal's API, for workers
POLL_WORKFLOW_TASK = define(api.PollWorkflowTaskQueueRequest, api.PollWorkflowTaskQueueResponse)
COMPLETE_WORKFLOW_TASK = define(api.RespondWorkflowTaskCompletedRequest, api.RespondWorkflowTaskCompletedResponse)
FAIL_WORKFLOW_TASK = define(api.RespondWorkflowTaskFailedRequest, api.RespondWorkflowTaskFailedResponse)
ANSWER_QUERY = define(api.RespondQueryTaskCompletedRequest, api.RespondQueryTaskCompletedResponse)
RESET_STICKY = define(api.ResetStickyTaskQueueRequest, api.ResetStickyTaskQueueResponse)
POLL_ACTIVITY_TASK = define(api.PollActivityTaskQueueRequest, api.PollActivityTaskQueueResponse)
HEARTBEAT = define(api.RecordActivityTaskHeartbeatRequest, api.RecordActivityTaskHeartbeatResponse)
COMPLETE_ACTIVITY = define(api.RespondActivityTaskCompletedRequest, api.RespondActivityTaskCompletedResponse)
FAIL_ACTIVITY = define(api.RespondActivityTaskFailedRequest, api.RespondActivityTaskFailedResponse)
CONFIRM_ACTIVITY_CANCELED = define(api.RespondActivityTaskCanceledRequest, api.RespondActivityTaskCanceledResponse)
POLL_NEXUS_TASK = define(api.PollNexusTaskQueueRequest, api.PollNexusTaskQueueResponse)
SHUTDOWN_WORKER = define(api.ShutdownWorkerRequest, api.ShutdownWorkerResponse)

# Perdure's own, on the stream only
COMPLETE_AND_CONTINUE = Call("Advance", worker.CompleteAndContinueRequest, worker.CompleteAndContinueResponse)
EXECUTE = Call("Execute", api.StartWorkflowExecutionRequest, worker.ExecuteResponse)
KEEP_ALIVE = Call("Attend", worker.KeepAliveRequest, worker.KeepAliveResponse)
RECLAIM_TASK = define(worker.ReclaimTaskRequest, worker.ReclaimTaskResponse)
RELEASE_TASK = define(worker.ReleaseTaskRequest, worker.ReleaseTaskResponse)
WATCH_RUN = define(worker.WatchRunRequest, worker.RunStatus)
GET_DEMAND = define(repair.GetDemandRequest, repair.GetDemandResponse)
LIST_TASK_QUEUES = define(repair.ListTaskQueuesRequest, repair.ListTaskQueuesResponse)

# Between roles only
GRANT_PERMIT = Call("Admit", roles.GrantPermitRequest, roles.GrantPermitResponse)
APPLY_RETENTION = Call("RetireRun", roles.ApplyRetentionRequest, roles.ApplyRetentionResponse)
OFFER_TASKS = define(roles.OfferTasksRequest, roles.OfferTasksResponse)
START_WORKFLOW_TASK = Call("StartWorkflowTask", roles.StartTaskRequest, api.PollWorkflowTaskQueueResponse)
START_ACTIVITY_TASK = Call("StartActivityTask", roles.StartTaskRequest, api.PollActivityTaskQueueResponse)
LIST_BACKLOG = define(roles.ListBacklogRequest, roles.ListBacklogResponse)
REPORT_SESSIONS = define(roles.ReportSessionsRequest, roles.ReportSessionsResponse)
START_CHILD = define(roles.StartChildRequest, api.StartWorkflowExecutionResponse)
DELIVER = define(roles.DeliverRequest, roles.DeliverResponse)
REPORT_CHILD_CLOSED = define(roles.ReportChildClosedRequest, roles.ReportChildClosedResponse)
VERIFY_CHILD_COMPLETION = Call("AskAfterChild", roles.VerifyChildCompletionRequest, roles.VerifyChildCompletionResponse)
DESCRIBE_PARTITION = Call("DescribePartition", roles.Partition, api.DescribeTaskQueueResponse)
