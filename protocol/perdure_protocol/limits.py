"""Sizes and counts past which a request is refused."""

from dataclasses import dataclass

MIB = 1 << 20

PAYLOAD_BYTES = 2 * MIB
MESSAGE_BYTES = 16 * MIB
NAME_BYTES = 1000
PENDING_PER_KIND = 2000
HISTORY_EVENTS = 51_200
HISTORY_BYTES = 50 * MIB
CALLS_PER_STREAM = 50_000
WAITING_STARTS = 1000
BUFFERED_EVENTS = 10_000
# A workflow task takes no further update, or query, once those that it has add up to this.
TASK_MESSAGE_BYTES = MIB

# How long a workflow id remembers a request, and so how long a client may retry one whose outcome it does not know.
# The difference allows for clocks that disagree and for a retry that is slow to arrive.
REQUEST_ID_SECONDS = 300
RETRY_SECONDS = 240

# Lets a payload of exactly the limit through with its metadata.
PAYLOAD_FRAMING_BYTES = 1024
# Of a failure's causes. Protobuf refuses to read a message that is nested a hundred deep.
FAILURE_DEPTH = 50


@dataclass(frozen=True, slots=True)
class RunLimits:
    """Those that a namespace's policy may change. A run that would pass one stalls until it is raised."""

    history_events: int = HISTORY_EVENTS
    history_bytes: int = HISTORY_BYTES
    # Activities, children, and messages to other workflows, each.
    pending: int = PENDING_PER_KIND
    child_depth: int = 100
    # For the whole namespace, on each Frontend.
    requests_per_second: int = 20_000
