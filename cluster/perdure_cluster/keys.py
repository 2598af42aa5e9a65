"""Store keys that more than one role reads, and the escaping of user-supplied names in keys."""

from functools import cache, lru_cache
from urllib.parse import quote, unquote

ROOT = b"/perdure/"

# summaries/<namespace>/<workflow id>/<run id> holds the run's WorkflowExecutionInfo. History writes it.
SUMMARIES = ROOT + b"summaries/"

# owners/<shard> holds the id of the member that owns the shard, and is attached to that member's lease.
CLAIMS = ROOT + b"owners/"

# Rewritten with every claim and attached to no lease, so its revision shows when a shard was last claimed.
LAST_CLAIM = ROOT + b"last-claim"


@lru_cache(maxsize=1024)
def encode_segment(name: str) -> bytes:
    """Escapes slashes, so that one name's keys never fall under another name's prefix."""
    return quote(name, safe="").encode()


def decode_segment(escaped: bytes) -> str:
    return unquote(escaped)


@cache
def shard_prefix(shard: int) -> bytes:
    return ROOT + b"shards/%03d/" % shard


def claim_key(shard: int) -> bytes:
    return CLAIMS + b"%03d" % shard
