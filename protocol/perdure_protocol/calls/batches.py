"""The calls on batch operations: Temporal's, and Perdure's own batch of purges."""

from temporalio.api.workflowservice import v1 as api

from perdure_protocol import rbac
from perdure_protocol.endpoint import Acl, define
from perdure_protocol.proto.batch_pb2 import PurgeBatchRequest, PurgeBatchResponse

START_BATCH = define(
    api.StartBatchOperationRequest,
    api.StartBatchOperationResponse,
    [rbac.CONTROL, rbac.SIGNAL, rbac.DELETE],
    acl=Acl("batch"),
)
# Stopping a batch changes no run, so an access policy counts it as a read.
STOP_BATCH = define(
    api.StopBatchOperationRequest, api.StopBatchOperationResponse, [rbac.CONTROL], acl=Acl("batch", "read")
)
DESCRIBE_BATCH = define(
    api.DescribeBatchOperationRequest, api.DescribeBatchOperationResponse, [rbac.READ], acl=Acl("batch", "read")
)
LIST_BATCHES = define(
    api.ListBatchOperationsRequest, api.ListBatchOperationsResponse, [rbac.READ], acl=Acl("batch", "read")
)
# No `acl`: the job lists and purges as its caller, so each run is checked.
PURGE_BATCH = define(PurgeBatchRequest, PurgeBatchResponse, [rbac.READ, rbac.DELETE])
