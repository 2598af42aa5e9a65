"""Temporal's calls on batch operations."""

from temporalio.api.workflowservice import v1 as api

from perdure_protocol import rbac
from perdure_protocol.endpoint import Acl, define

START_BATCH = define(
    api.StartBatchOperationRequest,
    api.StartBatchOperationResponse,
    [rbac.CONTROL, rbac.SIGNAL, rbac.DELETE],
    acl=Acl("batch"),
)
STOP_BATCH = define(
    api.StopBatchOperationRequest, api.StopBatchOperationResponse, [rbac.CONTROL], acl=Acl("batch", "read")
)
DESCRIBE_BATCH = define(
    api.DescribeBatchOperationRequest, api.DescribeBatchOperationResponse, [rbac.READ], acl=Acl("batch", "read")
)
LIST_BATCHES = define(
    api.ListBatchOperationsRequest, api.ListBatchOperationsResponse, [rbac.READ], acl=Acl("batch", "read")
)
