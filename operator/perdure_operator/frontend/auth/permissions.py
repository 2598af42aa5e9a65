"""What each call needs, as RBAC verbs on resources of the group perdure.io."""

from typing import NamedTuple


class Permission(NamedTuple):
    verb: str
    resource: str

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}.perdure.io"


READ = Permission("get", "workflowexecutions")
START = Permission("create", "workflowexecutions")
CONTROL = Permission("update", "workflowexecutions")
DELETE = Permission("delete", "workflowexecutions")
SIGNAL = Permission("create", "workflowsignals")
READ_SCHEDULES = Permission("get", "workflowschedules")
MANAGE_POLICIES = Permission("update", "workflowaccesspolicies")
# No objects of these two resources exist: they are only names for RBAC.
POLL = Permission("poll", "taskqueues")
CONFIGURE = Permission("update", "namespaces")
# Cluster-wide. A call that is not listed below needs it.
OPERATE = Permission("operate", "engine")

_CALLS: dict[tuple[Permission, ...], str] = {
    (): "GetSystemInfo GetClusterInfo",
    (READ,): """
        DescribeWorkflowExecution GetWorkflowExecutionHistory GetWorkflowExecutionHistoryReverse QueryWorkflow WatchRun
        PollWorkflowExecutionUpdate ListWorkflowExecutions ListOpenWorkflowExecutions ListClosedWorkflowExecutions
        CountWorkflowExecutions DescribeBatchOperation ListBatchOperations DescribeTaskQueue GetDemand ListTaskQueues
        DescribeWorkerDeployment DescribeWorkerDeploymentVersion ListWorkerDeployments
        DescribeNamespace ListNamespaces ListSearchAttributes Verify
    """,
    (START,): "StartWorkflowExecution",
    (SIGNAL,): "SignalWorkflowExecution UpdateWorkflowExecution",
    (START, SIGNAL): "SignalWithStartWorkflowExecution ExecuteMultiOperation",
    (CONTROL,): """
        RequestCancelWorkflowExecution TerminateWorkflowExecution PauseWorkflowExecution UnpauseWorkflowExecution
        ResetWorkflowExecution UpdateWorkflowExecutionOptions StopBatchOperation
    """,
    (DELETE,): "DeleteWorkflowExecution Purge",
    (READ, START): "Execute Rerun",
    (CONTROL, SIGNAL, DELETE): "StartBatchOperation",
    (READ_SCHEDULES,): "DescribeSchedule ListSchedules CountSchedules ListScheduleMatchingTimes",
    (Permission("create", "workflowschedules"),): "CreateSchedule",
    (Permission("update", "workflowschedules"),): "UpdateSchedule PatchSchedule",
    (Permission("delete", "workflowschedules"),): "DeleteSchedule",
    (POLL,): """
        Attend Advance ReclaimTask ReleaseTask FindBuild RecordBuild ShutdownWorker ResetStickyTaskQueue
        PollWorkflowTaskQueue RespondWorkflowTaskCompleted RespondWorkflowTaskFailed RespondQueryTaskCompleted
        PollActivityTaskQueue RecordActivityTaskHeartbeat RecordActivityTaskHeartbeatById
        RespondActivityTaskCompleted RespondActivityTaskCompletedById RespondActivityTaskFailed
        RespondActivityTaskFailedById RespondActivityTaskCanceled RespondActivityTaskCanceledById
        PollNexusTaskQueue
    """,
    (CONFIGURE,): """
        RegisterNamespace UpdateNamespace AddSearchAttributes RemoveSearchAttributes
        SetWorkerDeploymentCurrentVersion SetWorkerDeploymentRampingVersion
        DeleteWorkerDeployment DeleteWorkerDeploymentVersion UpdateTaskQueueConfig
    """,
    (MANAGE_POLICIES,): "SetPolicy ListPolicies",
    # The operator makes these in process.
    (OPERATE,): "PublishDefinition FindTombstones SetTombstone",
}

REQUIRED_PERMISSIONS = {name: rights for rights, names in _CALLS.items() for name in names.split()}
