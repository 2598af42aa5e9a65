"""WorkflowPolicy and WorkflowAccessPolicy: the retention, limits and access rules of a namespace."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from perdure_model.base import Duration, Model
from perdure_model.resources.common import Name, Status, ValidationRule
from perdure_protocol.proto import policy_pb2 as messages

_Count = Annotated[int, Field(ge=1, le=2**31 - 1)]


class RetentionSpec(Model):
    """How long finished runs stay in the store, by how they ended. Of several policies, the longest applies."""

    any: Duration | None = None
    """For the outcomes that have no setting of their own. By default, 7d."""
    completed: Duration | None = None
    """For runs that succeeded."""
    failed: Duration | None = None
    """For runs that failed."""
    terminated: Duration | None = None
    """For runs that were terminated."""
    canceled: Duration | None = None
    """For runs that were canceled. By default, as for terminated."""
    timed_out: Duration | None = None
    """For runs that timed out. By default, as for failed."""
    continued_as_new: Duration | None = None
    """For runs that continued as new. By default, as for completed."""


class Limits(Model):
    """A run that would exceed a limit stalls until the limit is raised. Of several policies, the lowest applies."""

    history_events: _Count | None = None
    """Events in one run's history. By default, 51200."""
    history_bytes: _Count | None = None
    """Bytes in one run's history. By default, 50 MiB."""
    pending: _Count | None = None
    """A run's pending activities, children, Nexus operations and messages to other runs, each. By default, 2000."""
    child_depth: _Count | None = None
    """How deep children may be nested. By default, 100."""
    requests_per_second: _Count | None = None
    """Clients' requests in this namespace, on each Frontend. Excess requests are refused. By default, 20000."""


class ConcurrencyLimit(Model):
    """A limit on how many matching workflows run at once. Later ones wait for a slot, in the order of their starts."""

    name: Name
    """What waiting runs show as their reason."""
    workflow_type: Name | None = None
    """The workflow type that the limit applies to. * matches any text. By default, all types together."""
    key: Name | None = None
    """A label or a search attribute. The limit then applies to each of its values, and not to runs that lack it."""
    max_running: _Count
    """The maximum number that may run at once."""


class TaskQueueRate(Model):
    """How fast a task queue dispatches activities, to all its workers together."""

    name: Name
    """The task queue."""
    activities_per_second: float = Field(ge=0)
    """The rate. 0 stops all dispatch."""


class PolicySpec(Model):
    """Retention and limits for the runs of this namespace."""

    retention: RetentionSpec | None = None
    """How long finished runs stay in the store, by how they ended. Of several policies, the longest applies."""
    limits: Limits | None = None
    """Limits on each run, and on the rate of requests. Of several policies, the lowest applies."""
    concurrency: list[ConcurrencyLimit] = Field(default_factory=list, max_length=100)
    """Limits on how many workflows run at once. They apply to workflows that start after they are set."""
    task_queues: list[TaskQueueRate] = Field(default_factory=list, max_length=1000)
    """Limits on the rates of task queues."""

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        for field, entries in (("concurrency", self.concurrency), ("taskQueues", self.task_queues)):
            if len({each.name for each in entries}) < len(entries):
                raise ValueError(f"each entry of {field} needs a name of its own")
        return self

    def to_proto(self) -> messages.Policy:
        policy = messages.Policy(
            limits=_set_fields(self.limits) if self.limits else None,
            concurrency=[messages.ConcurrencyLimit(**_set_fields(limit)) for limit in self.concurrency],
            task_queue_rates={queue.name: queue.activities_per_second for queue in self.task_queues},
        )
        if self.retention:
            for outcome, period in self.retention.to_manifest().items():
                policy.retention[outcome].FromTimedelta(Duration(period).timedelta)
        return policy


Operation = Literal["start", "signal", "query", "update", "cancel", "terminate", "read", "activity", "nexus"]


class AccessRule(Model):
    """Allows the listed callers to perform the listed operations on the listed workflows or activities."""

    RULES: ClassVar[list[ValidationRule]] = [
        ValidationRule("has(self.namespaces) || has(self.serviceAccounts)", "set namespaces or serviceAccounts"),
    ]

    namespaces: list[Name] | None = Field(default=None, min_length=1)
    """Workflows in these namespaces may call into this one. Without a rule, none may. * matches any text."""
    service_accounts: list[Annotated[str, Field(pattern="^[^/]+/[^/]+$")]] | None = Field(default=None, min_length=1)
    """Clients, each as NAMESPACE/NAME. Once a rule lists any for a workflow type, no other client may use that type."""
    names: list[Name] = Field(min_length=1)
    """Workflow types, activity types, and Nexus operations as SERVICE/OPERATION. * matches any text."""
    operations: list[Operation] | None = Field(default=None, min_length=1)
    """What the callers may do. By default, everything."""

    @model_validator(mode="after")
    def _has_callers(self) -> Self:
        if not (self.namespaces or self.service_accounts):
            raise ValueError("set namespaces or serviceAccounts")
        return self


class AccessPolicySpec(Model):
    """Who may use the workflows and activities of this namespace. The rules of all its policies add up."""

    rules: list[AccessRule] = Field(min_length=1, max_length=200)
    """What is allowed."""

    def to_proto(self) -> messages.Policy:
        return messages.Policy(access=[messages.AccessRule(**_set_fields(rule)) for rule in self.rules])


class PolicyStatus(Status):
    """Whether the engine applies the policy. The conditions are Ready and Stalled."""


SPECS: dict[str, type[PolicySpec | AccessPolicySpec]] = {
    "WorkflowPolicy": PolicySpec,
    "WorkflowAccessPolicy": AccessPolicySpec,
}


def policy_request(
    kind: str, namespace: str, name: str, spec: PolicySpec | AccessPolicySpec | None
) -> messages.SetPolicyRequest:
    """With no spec, it removes the policy."""
    policy = spec.to_proto() if spec else None
    return messages.SetPolicyRequest(namespace=namespace, name=f"{kind}/{name}", policy=policy)


def _set_fields(model: Model) -> dict[str, Any]:
    return model.model_dump(by_alias=False, exclude_none=True)
