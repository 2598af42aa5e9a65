"""Keys that more than one role reads, and how users' names go into any key."""

from functools import lru_cache
from urllib.parse import quote, unquote

ROOT = b"/perdure/"

# Under it, <namespace>/<workflow id>/<run id> holds the run's WorkflowExecutionInfo. History writes it.
SUMMARIES = ROOT + b"summaries/"

# Under it, <shard> holds the id of the member that owns the shard, on that member's lease.
CLAIMS = ROOT + b"claims/"

# Written with every claim, and on no lease, so its revision says whether any shard has been claimed since.
LAST_CLAIM = ROOT + b"last-claim"


@lru_cache(maxsize=1024)
def encode_segment(name: str) -> bytes:
    """A name with its slashes escaped, so that no name's keys lie under another's prefix."""
    return quote(name, safe="").encode()


def decode_segment(escaped: bytes) -> str:
    return unquote(escaped)


def shard_prefix(shard: int) -> bytes:
    return ROOT + b"shards/%03d/" % shard


def claim_key(shard: int) -> bytes:
    return CLAIMS + b"%03d" % shard
