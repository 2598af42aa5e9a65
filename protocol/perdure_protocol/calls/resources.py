"""The operator's own calls to Frontend, which it makes in process."""

from perdure_protocol import rbac
from perdure_protocol.endpoint import define
from perdure_protocol.proto import resources_pb2 as resources

FIND_TOMBSTONES = define(resources.FindTombstonesRequest, resources.FindTombstonesResponse, [rbac.OPERATE])
SET_TOMBSTONE = define(resources.SetTombstoneRequest, resources.SetTombstoneResponse, [rbac.OPERATE])
PUBLISH_DEFINITION = define(resources.PublishDefinitionRequest, resources.PublishDefinitionResponse, [rbac.OPERATE])
