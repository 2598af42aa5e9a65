"""What each call needs, as RBAC verbs on resources of the group perdure.io."""

from typing import NamedTuple


class Right(NamedTuple):
    verb: str
    resource: str

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}.perdure.io"


READ = Right("get", "workflowexecutions")
START = Right("create", "workflowexecutions")
STEER = Right("update", "workflowexecutions")
DELETE = Right("delete", "workflowexecutions")
SIGNAL = Right("create", "workflowsignals")
READ_SCHEDULES = Right("get", "workflowschedules")
GOVERN = Right("update", "workflowaccesspolicies")
# No objects of these two resources exist: they are only names for RBAC.
WORK = Right("poll", "taskqueues")
CONFIGURE = Right("update", "namespaces")
# Cluster-wide. A call that is not listed below needs it.
OPERATE = Right("operate", "engine")

_CALLS: dict[tuple[Right, ...], str] = {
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
    (STEER,): """
        RequestCancelWorkflowExecution TerminateWorkflowExecution PauseWorkflowExecution UnpauseWorkflowExecution
        ResetWorkflowExecution UpdateWorkflowExecutionOptions StopBatchOperation
    """,
    (DELETE,): "DeleteWorkflowExecution Purge",
    (READ, START): "Execute Rerun",
    (STEER, SIGNAL, DELETE): "StartBatchOperation",
    (READ_SCHEDULES,): "DescribeSchedule ListSchedules CountSchedules ListScheduleMatchingTimes",
    (Right("create", "workflowschedules"),): "CreateSchedule",
    (Right("update", "workflowschedules"),): "UpdateSchedule PatchSchedule",
    (Right("delete", "workflowschedules"),): "DeleteSchedule",
    (WORK,): """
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
    (GOVERN,): "SetPolicy ListPolicies",
    # The operator makes these in process.
    (OPERATE,): "PublishDefinition FindTombstones SetTombstone",
}

NEEDS = {name: rights for rights, names in _CALLS.items() for name in names.split()}
