"""Sizes and counts past which a request is refused."""

MIB = 1 << 20

PAYLOAD_BYTES = 2 * MIB
MESSAGE_BYTES = 16 * MIB
NAME_BYTES = 1000
PENDING_PER_KIND = 2000
HISTORY_EVENTS = 51_200
HISTORY_BYTES = 50 * MIB
CALLS_PER_STREAM = 50_000
BUFFERED_EVENTS = 10_000

# Lets a payload of exactly the limit through with its metadata.
PAYLOAD_FRAMING_BYTES = 1024
