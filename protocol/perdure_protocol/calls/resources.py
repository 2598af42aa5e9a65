"""The operator's own calls to Frontend."""

from perdure_protocol.endpoint import define
from perdure_protocol.proto import resources_pb2 as resources

FIND_TOMBSTONES = define(resources.FindTombstonesRequest, resources.FindTombstonesResponse)
SET_TOMBSTONE = define(resources.SetTombstoneRequest, resources.SetTombstoneResponse)
PUBLISH_DEFINITION = define(resources.PublishDefinitionRequest, resources.PublishDefinitionResponse)
