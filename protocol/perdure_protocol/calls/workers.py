"""The calls by which workers report themselves, and those that list them."""

from temporalio.api.workflowservice import v1 as api

from perdure_protocol import rbac
from perdure_protocol.endpoint import define
from perdure_protocol.proto.roles_pb2 import Partition

# Frontend passes the first three to Matching, with the namespace's id for its name, since a name can be used again.
RECORD_HEARTBEAT = define(api.RecordWorkerHeartbeatRequest, api.RecordWorkerHeartbeatResponse, [rbac.POLL])
DESCRIBE = define(api.DescribeWorkerRequest, api.DescribeWorkerResponse, [rbac.READ])
LIST = define(api.ListWorkersRequest, api.ListWorkersResponse, [rbac.READ])
COUNT = define(api.CountWorkersRequest, api.CountWorkersResponse, [rbac.READ])


def registry_partition(namespace_id: str) -> Partition:
    """The Matching host that owns this partition keeps the namespace's workers."""
    return Partition(namespace=namespace_id)
