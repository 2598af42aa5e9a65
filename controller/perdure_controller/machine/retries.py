"""Whether, and when, a failed activity or workflow is tried again."""

from typing import NamedTuple

from temporalio.api.common.v1 import RetryPolicy
from temporalio.api.enums.v1 import RetryState, TimeoutType
from temporalio.api.failure.v1 import Failure

from perdure_protocol.conversions import MAX_WAIT, duration, duration_ns
from perdure_protocol.util.units import SECOND

TIMEOUT_NAMES = {
    TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE: "StartToClose",
    TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_START: "ScheduleToStart",
    TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_CLOSE: "ScheduleToClose",
    TimeoutType.TIMEOUT_TYPE_HEARTBEAT: "Heartbeat",
}

_KEPT_FAILURE_BYTES = 16_384


class RetryDecision(NamedTuple):
    state: RetryState.ValueType
    delay: int = 0

    @property
    def will_retry(self) -> bool:
        return self.state == RetryState.RETRY_STATE_IN_PROGRESS


def fill_defaults(policy: RetryPolicy) -> None:
    initial = duration_ns(policy.initial_interval)
    if not initial:
        policy.initial_interval.seconds = 1
        initial = SECOND
    if not duration_ns(policy.maximum_interval):
        policy.maximum_interval.CopyFrom(duration(min(100 * initial, MAX_WAIT)))
    if not policy.backoff_coefficient:
        policy.backoff_coefficient = 2


def decide(policy: RetryPolicy, attempt: int, failure: Failure, time_left: int | None) -> RetryDecision:
    if not is_retryable(policy, failure):
        return RetryDecision(RetryState.RETRY_STATE_NON_RETRYABLE_FAILURE)
    if 0 < policy.maximum_attempts <= attempt:
        return RetryDecision(RetryState.RETRY_STATE_MAXIMUM_ATTEMPTS_REACHED)
    delay = max(duration_ns(failure.application_failure_info.next_retry_delay), 0) or backoff(policy, attempt)
    if time_left is not None and delay > time_left:
        return RetryDecision(RetryState.RETRY_STATE_TIMEOUT)
    return RetryDecision(RetryState.RETRY_STATE_IN_PROGRESS, delay)


def truncate_failure(failure: Failure) -> Failure:
    """A failure small enough to be written with every attempt."""
    if failure.ByteSize() <= _KEPT_FAILURE_BYTES:
        return failure
    short = Failure(message=failure.message[:1000], source=failure.source, stack_trace=failure.stack_trace[-3000:])
    short.application_failure_info.type = failure.application_failure_info.type[:200]
    return short


def backoff(policy: RetryPolicy, attempt: int) -> int:
    """The wait after that attempt has failed."""
    maximum = duration_ns(policy.maximum_interval)
    try:
        return int(min(duration_ns(policy.initial_interval) * policy.backoff_coefficient ** (attempt - 1), maximum))
    except OverflowError:
        return maximum


def is_retryable(policy: RetryPolicy, failure: Failure) -> bool:
    match failure.WhichOneof("failure_info"):
        case "application_failure_info":
            info = failure.application_failure_info
            return not info.non_retryable and info.type not in policy.non_retryable_error_types
        case "timeout_failure_info":
            name = TIMEOUT_NAMES.get(failure.timeout_failure_info.timeout_type)
            is_excluded = f"TemporalTimeout:{name}" in policy.non_retryable_error_types
            return name in ("StartToClose", "Heartbeat") and not is_excluded
        case "server_failure_info":
            return not failure.server_failure_info.non_retryable
        case "canceled_failure_info" | "terminated_failure_info":
            return False
    return True
