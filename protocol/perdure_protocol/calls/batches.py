"""Temporal's calls on batch operations."""

from temporalio.api.workflowservice import v1 as api

from perdure_protocol.endpoint import define

START_BATCH = define(api.StartBatchOperationRequest, api.StartBatchOperationResponse)
STOP_BATCH = define(api.StopBatchOperationRequest, api.StopBatchOperationResponse)
DESCRIBE_BATCH = define(api.DescribeBatchOperationRequest, api.DescribeBatchOperationResponse)
LIST_BATCHES = define(api.ListBatchOperationsRequest, api.ListBatchOperationsResponse)
