"""The calls behind a worker's replay gate."""

from perdure_protocol import rbac
from perdure_protocol.endpoint import define
from perdure_protocol.proto import builds_pb2

FIND_BUILD = define(builds_pb2.FindBuildRequest, builds_pb2.FindBuildResponse, [rbac.POLL])
RECORD_BUILD = define(builds_pb2.RecordBuildRequest, builds_pb2.RecordBuildResponse, [rbac.POLL])
