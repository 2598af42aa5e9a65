"""The error for a start that a History host has no time for. It says which starts to hold back, and for how long."""

from typing import NamedTuple

from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from temporalio.api.enums.v1 import ResourceExhaustedCause
from temporalio.api.errordetails.v1 import ResourceExhaustedFailure

from perdure_protocol.conversions import duration, nanos
from perdure_protocol.errors import CallError, ResourceExhausted
from perdure_protocol.util.units import SECOND

MAX_PUSHBACK_SECONDS = 0.5

_REASON = "TOO_MANY_STARTS"


class Pushback(NamedTuple):
    seconds: float
    # A character for each shard: "1" if the overloaded host owns it, and otherwise "0".
    shards: str


def overloaded(message: str, pushback: Pushback) -> ResourceExhausted:
    return ResourceExhausted(
        message,
        # First, since some of Temporal's SDKs read no other detail.
        ResourceExhaustedFailure(cause=ResourceExhaustedCause.RESOURCE_EXHAUSTED_CAUSE_SYSTEM_OVERLOADED),
        RetryInfo(retry_delay=duration(int(pushback.seconds * SECOND))),
        ErrorInfo(reason=_REASON, metadata={"shards": pushback.shards}),
    )


def read_pushback(error: CallError) -> Pushback | None:
    """None for any other refusal, such as that of a rate limit or of a full store."""
    retry, info = error.detail(RetryInfo), error.detail(ErrorInfo)
    if retry is None or info is None or info.reason != _REASON or not info.metadata["shards"]:
        return None
    return Pushback(min(nanos(retry.retry_delay) / SECOND, MAX_PUSHBACK_SECONDS), info.metadata["shards"])
