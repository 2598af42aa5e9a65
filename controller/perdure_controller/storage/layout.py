"""The keys of History. docs/storage.md describes them."""

from typing import NamedTuple

from perdure_cluster.keys import ROOT, SUMMARIES, name_in, segment, shard_prefix
from perdure_controller.machine.transfer import Queue
from perdure_protocol.proto.roles_pb2 import Task
from perdure_protocol.protos import urgency

ACTIVE = b"active/"
DUE = b"due/"
EXPIRY = b"expiry/"
STAGED = b"staged/"

BACKLOG = ROOT + b"backlog/"

EVENTS = b"events/"
STATE = b"state/"
CHUNKS = b"chunks/"


class RunName(NamedTuple):
    namespace: str
    workflow_id: str
    run_id: str


class WorkflowKeys:
    __slots__ = ("path", "shard")

    def __init__(self, shard: int, namespace: str, workflow_id: str) -> None:
        self.shard = shard_prefix(shard)
        self.path = segment(namespace) + b"/" + segment(workflow_id)

    @property
    def head(self) -> bytes:
        return self.shard + b"ids/" + self.path


class RunKeys:
    __slots__ = ("path", "prefix", "shard")

    def __init__(self, workflow: WorkflowKeys, run_id: str) -> None:
        self.shard = workflow.shard
        self.path = workflow.path + b"/" + segment(run_id)
        self.prefix = b"%bruns/%b/" % (self.shard, self.path)

    @property
    def active(self) -> bytes:
        return self.shard + ACTIVE + self.path

    @property
    def summary(self) -> bytes:
        return SUMMARIES + self.path

    def timed(self, index: bytes, when: int) -> bytes:
        return self.shard + index + time_key(when) + self.path

    def backlog(self, queue: Queue, first: Task) -> bytes:
        return backlog_prefix(queue) + b"%010d/" % urgency(first.priority) + time_key(first.scheduled_at) + self.path


def events_name(last_event_id: int) -> bytes:
    """Named by its last event, so that a range from any event id begins with the record that holds it."""
    return EVENTS + b"%012d" % last_event_id


def state_name(version: int) -> bytes:
    return STATE + b"%012d" % version


def time_key(when: int) -> bytes:
    return b"%020d/" % when


def running_prefix(queue: Queue) -> bytes:
    return ROOT + b"running/%b/%b/%d/" % (segment(queue.namespace), segment(queue.task_queue), queue.kind)


def backlog_prefix(queue: Queue) -> bytes:
    """Outside the shards, so that one read gives a queue's oldest tasks."""
    names = (queue.namespace, queue.task_queue, str(queue.kind), queue.pinned_version)
    return BACKLOG + b"".join(segment(name) + b"/" for name in names)


def run_named_by(index_key: bytes) -> RunName:
    return RunName(*map(name_in, index_key.rsplit(b"/", 3)[1:]))


def time_in(index_key: bytes) -> int:
    return int(index_key.rsplit(b"/", 4)[1])
