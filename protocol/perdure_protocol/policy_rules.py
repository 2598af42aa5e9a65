"""A namespace's policies, checked and merged into the rules that the roles apply."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status

from perdure_protocol.conversions import duration_ns
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.limits import RunLimits
from perdure_protocol.names import BUILT_IN_PREFIX
from perdure_protocol.proto.policy_pb2 import AccessRule, ConcurrencyLimit, Policy
from perdure_protocol.validation import check_name

# For each close status, the keys of `Policy.retention` to try, in order.
RETENTION_NAMES: dict[int, tuple[str, ...]] = {
    Status.WORKFLOW_EXECUTION_STATUS_COMPLETED: ("completed", "any"),
    Status.WORKFLOW_EXECUTION_STATUS_FAILED: ("failed", "any"),
    Status.WORKFLOW_EXECUTION_STATUS_CANCELED: ("canceled", "terminated", "any"),
    Status.WORKFLOW_EXECUTION_STATUS_TERMINATED: ("terminated", "any"),
    Status.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW: ("continuedAsNew", "completed", "any"),
    Status.WORKFLOW_EXECUTION_STATUS_TIMED_OUT: ("timedOut", "failed", "any"),
}
OPERATIONS = ("start", "signal", "query", "update", "cancel", "terminate", "read", "activity", "nexus")

_MAX_CONCURRENCY_LIMITS = 100
_MAX_POLICY_BYTES = 64 << 10


class PolicyRules:
    def __init__(self, policies: Sequence[Policy] = ()) -> None:
        self._retention: dict[str, int] = {}
        self.task_queue_rates: dict[str, float] = {}
        limits: dict[str, int] = {}
        for policy in policies:
            for name, period in policy.retention.items():
                self._retention[name] = max(duration_ns(period), self._retention.get(name, 0))
            for name, limit in policy.limits.items():
                limits[name] = min(limit, limits.get(name, limit))
            for name, rate in policy.task_queue_rates.items():
                self.task_queue_rates[name] = min(rate, self.task_queue_rates.get(name, rate))
        self.limits = RunLimits(**limits)
        by_name = {f"{policy.name}:{limit.name}": limit for policy in policies for limit in policy.concurrency}
        # Sorted, so that runs that need several permits request them in one order and cannot deadlock.
        self.concurrency: dict[str, ConcurrencyLimit] = {name: by_name[name] for name in sorted(by_name)}
        self._access = [rule for policy in policies for rule in policy.access]
        # Patterns for the workflow types that only some ServiceAccounts may use.
        self.reserved_types = [name for rule in self._access if rule.service_accounts for name in rule.names]
        self.has_type_acl = bool(self.reserved_types)

    def retention(self, status: int, default: int) -> int:
        return next((self._retention[name] for name in RETENTION_NAMES[status] if name in self._retention), default)

    def allows_namespace(self, caller: str, operation: str, name: str) -> bool:
        # A built-in activity would give another namespace the worker's Secrets and permissions.
        return not name.startswith(BUILT_IN_PREFIX) and any(
            matches_any(rule.namespaces, caller) and matches_any(rule.names, name) and _allows(rule, operation)
            for rule in self._access
        )

    def allows_service_account(self, account: str, operation: str, workflow_type: str) -> bool:
        is_reserved = matches_any(self.reserved_types, workflow_type)
        return not is_reserved or matches_any(self.allowed_types(account, operation), workflow_type)

    def allowed_types(self, account: str, operation: str) -> list[str]:
        """The patterns of reserved workflow types on which the account may perform the operation."""
        granting = (rule for rule in self._access if matches_any(rule.service_accounts, account))
        return [name for rule in granting if _allows(rule, operation) for name in rule.names]


def operation_name(call: Any) -> str:
    """As policies name the operation that a request, a command or an event calls."""
    return f"{call.service}/{call.operation}"


def matches(pattern: str, name: str) -> bool:
    """Glob matching in which only `*` is special."""
    if "*" not in pattern:
        return pattern == name
    return _compiled(pattern).fullmatch(name) is not None


def matches_any(patterns: Iterable[str], name: str) -> bool:
    return any(matches(pattern, name) for pattern in patterns)


def as_glob(pattern: str) -> str:
    return re.sub(r"([?\[])", r"[\1]", pattern)


def check_policy(policy: Policy) -> None:
    check_name("The policy's name", policy.name)
    if policy.ByteSize() > _MAX_POLICY_BYTES:
        raise InvalidArgument(f"A policy must fit in {_MAX_POLICY_BYTES} bytes.")
    retention_names = {name for names in RETENTION_NAMES.values() for name in names}
    _check_choices("retention", policy.retention, sorted(retention_names))
    _check_choices("limits", policy.limits, [field.name for field in dataclasses.fields(RunLimits)])
    if any(duration_ns(period) < 0 for period in policy.retention.values()):
        raise InvalidArgument("A retention cannot be negative.")
    rates_are_valid = all(rate >= 0 for rate in policy.task_queue_rates.values())
    if any(limit < 1 for limit in policy.limits.values()) or not rates_are_valid:
        raise InvalidArgument("A limit must be at least 1, and a rate at least 0.")
    names = {limit.name for limit in policy.concurrency}
    if len(names) != len(policy.concurrency) or len(names) > _MAX_CONCURRENCY_LIMITS:
        raise InvalidArgument(
            f"A policy may have {_MAX_CONCURRENCY_LIMITS} concurrency limits, each with its own name."
        )
    for limit in policy.concurrency:
        check_name("A concurrency limit's name", limit.name)
        if limit.max_running < 1:
            raise InvalidArgument(f"The concurrency limit {limit.name} must let at least one workflow run.")
    for rule in policy.access:
        _check_choices("operations", rule.operations, OPERATIONS)
        if not rule.names or not (rule.namespaces or rule.service_accounts):
            raise InvalidArgument("An access rule needs names, and namespaces or service accounts.")


def _check_choices(what: str, given: Iterable[str], choices: Sequence[str]) -> None:
    if unknown := sorted(set(given) - set(choices)):
        raise InvalidArgument(f"{what} cannot have {unknown[0]!r}; the choices are {', '.join(choices)}.")


def _allows(rule: AccessRule, operation: str) -> bool:
    return not rule.operations or operation in rule.operations


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(as_glob(pattern)))
