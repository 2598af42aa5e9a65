"""The options of activities and runs, and their mapping to Temporal's messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypedDict, TypeVar

from temporalio.api.command.v1 import Command, StartChildWorkflowExecutionCommandAttributes
from temporalio.api.common import v1 as common
from temporalio.api.enums.v1 import CommandType, ParentClosePolicy, WorkflowIdReusePolicy
from temporalio.api.workflowservice.v1 import SignalWithStartWorkflowExecutionRequest, StartWorkflowExecutionRequest

from perdure.payloads import ANY, UNKNOWN, encode_map
from perdure_protocol.names import NAMESPACE_HEADER

Choice = TypeVar("Choice")

Seconds = float | timedelta
Cancellation = Literal["request", "wait", "abandon"]
Versioning = Literal["pinned", "auto_upgrade"]

DEFAULT_ACTIVITY_TIMEOUT = timedelta(minutes=5)

_CANCELLATIONS = dict.fromkeys(("request", "wait", "abandon"))
_ID_REUSE = {
    "allow": WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE,
    "if_failed": WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE_FAILED_ONLY,
    "reject": WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE,
}
_ON_PARENT_CLOSE = {
    "terminate": ParentClosePolicy.PARENT_CLOSE_POLICY_TERMINATE,
    "cancel": ParentClosePolicy.PARENT_CLOSE_POLICY_REQUEST_CANCEL,
    "abandon": ParentClosePolicy.PARENT_CLOSE_POLICY_ABANDON,
}


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """When to try again. A `max_attempts` of 0 is no limit; `max_interval` is by default 100 times the first."""

    max_attempts: int = 0
    initial_interval: Seconds = 1
    backoff_coefficient: float = 2
    max_interval: Seconds | None = None
    # Classes or their names. Each covers its subclasses.
    non_retryable_errors: Sequence[str | type[BaseException]] | str | type[BaseException] = ()

    def to_proto(self) -> common.RetryPolicy:
        policy = common.RetryPolicy(
            maximum_attempts=self.max_attempts,
            backoff_coefficient=self.backoff_coefficient,
            non_retryable_error_types=[
                kind if isinstance(kind, str) else kind.__name__ for kind in one_or_many(self.non_retryable_errors)
            ],
        )
        set_durations(policy, initial_interval=self.initial_interval, maximum_interval=self.max_interval)
        return policy


class _Options(TypedDict, total=False):
    retry: RetryPolicy | common.RetryPolicy | None
    # From 1, which goes first, to 5.
    priority: int | None
    # A one-line description, shown in the history.
    summary: str | None
    header: Mapping[str, Any] | None


class ActivityOptions(_Options, total=False):
    task_queue: str | None
    # Another namespace, whose WorkflowAccessPolicy must allow the call.
    namespace: str | None
    # For one attempt.
    timeout: Seconds | None
    # For all attempts and the waits between them.
    total_timeout: Seconds | None
    # For the wait until a worker takes an attempt.
    queue_timeout: Seconds | None
    heartbeat_timeout: Seconds | None
    cancellation: Cancellation


class RunOptions(_Options, total=False):
    # For the whole chain of runs, through retries and continue-as-new.
    timeout: Seconds | None
    run_timeout: Seconds | None
    task_timeout: Seconds | None
    # Whether the id may be that of a closed run.
    id_reuse: Literal["allow", "if_failed", "reject"]
    cron: str | None
    memo: Mapping[str, Any] | None
    search_attributes: Mapping[str, Any] | None


class ChildOptions(RunOptions, total=False):
    id: str | None
    namespace: str | None
    task_queue: str | None
    on_parent_close: Literal["terminate", "cancel", "abandon"]
    cancellation: Cancellation


def one_or_many(given: Any) -> tuple[Any, ...]:
    """A bare name or class is one item, and not a sequence of letters."""
    return (given,) if isinstance(given, str | type) else tuple(given)


def as_timedelta(seconds: Seconds) -> timedelta:
    return seconds if isinstance(seconds, timedelta) else timedelta(seconds=seconds)


def set_durations(message: Any, **fields: Seconds | None) -> None:
    for field, seconds in fields.items():
        if seconds is not None:
            getattr(message, field).FromTimedelta(as_timedelta(seconds))


def choose(option: str, given: str, choices: Mapping[str, Choice]) -> Choice:
    if given not in choices:
        raise ValueError(f"{option} is {given!r}; it must be one of {', '.join(choices)}.")
    return choices[given]


def refuse_unknown(options: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"There is no option {min(unknown)!r}. The options are {', '.join(sorted(known))}.")


def activity_command(name: str, options: ActivityOptions) -> Command:
    refuse_unknown(options, ActivityOptions.__optional_keys__)
    choose("cancellation", options.get("cancellation", "request"), _CANCELLATIONS)
    command = Command(command_type=CommandType.COMMAND_TYPE_SCHEDULE_ACTIVITY_TASK)
    attributes = command.schedule_activity_task_command_attributes
    attributes.activity_type.name = name
    attributes.task_queue.name = options.get("task_queue") or ""
    total = options.get("total_timeout")
    set_durations(
        attributes,
        start_to_close_timeout=options.get("timeout") or total or DEFAULT_ACTIVITY_TIMEOUT,
        schedule_to_close_timeout=total,
        schedule_to_start_timeout=options.get("queue_timeout"),
        heartbeat_timeout=options.get("heartbeat_timeout"),
    )
    _apply(options, attributes, command)
    return command


def child_command(name: str, options: ChildOptions) -> Command:
    refuse_unknown(options, ChildOptions.__optional_keys__)
    choose("cancellation", options.get("cancellation", "wait"), _CANCELLATIONS)
    command = Command(command_type=CommandType.COMMAND_TYPE_START_CHILD_WORKFLOW_EXECUTION)
    attributes = command.start_child_workflow_execution_command_attributes
    attributes.workflow_type.name = name
    attributes.workflow_id = options.get("id") or ""
    attributes.task_queue.name = options.get("task_queue") or ""
    policy = options.get("on_parent_close", "terminate")
    attributes.parent_close_policy = choose("on_parent_close", policy, _ON_PARENT_CLOSE)
    apply_run_options(options, attributes, command)
    return command


Start = StartWorkflowExecutionRequest | SignalWithStartWorkflowExecutionRequest


def apply_run_options(
    options: RunOptions, start: Start | StartChildWorkflowExecutionCommandAttributes, summarized: Start | Command
) -> None:
    set_durations(
        start,
        workflow_execution_timeout=options.get("timeout"),
        workflow_run_timeout=options.get("run_timeout"),
        workflow_task_timeout=options.get("task_timeout"),
    )
    start.workflow_id_reuse_policy = choose("id_reuse", options.get("id_reuse", "allow"), _ID_REUSE)
    start.cron_schedule = options.get("cron") or ""
    if memo := options.get("memo"):
        encode_map(memo, start.memo.fields)
    if search_attributes := options.get("search_attributes"):
        encode_search_attributes(search_attributes, start.search_attributes)
    _apply(options, start, summarized)


def encode_search_attributes(values: Mapping[str, Any], into: common.SearchAttributes) -> None:
    # An empty list is how a value is removed.
    values = {name: [] if value is None else value for name, value in values.items()}
    # The server knows each attribute's type, so a datetime or a set of keywords needs no hint.
    encode_map(values, into.indexed_fields, UNKNOWN)


def set_retry(attributes: Any, retry: RetryPolicy | common.RetryPolicy | None) -> None:
    if retry is not None:
        attributes.retry_policy.CopyFrom(retry.to_proto() if isinstance(retry, RetryPolicy) else retry)


def _apply(options: _Options, attributes: Any, summarized: Start | Command) -> None:
    set_retry(attributes, options.get("retry"))
    if priority := options.get("priority"):
        attributes.priority.priority_key = priority
    if header := options.get("header"):
        encode_map(header, attributes.header.fields)
    if namespace := options.get("namespace"):
        ANY.encode(namespace, attributes.header.fields[NAMESPACE_HEADER])
    if summary := options.get("summary"):
        ANY.encode(summary, summarized.user_metadata.summary)
