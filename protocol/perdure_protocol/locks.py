"""A definition's locks. A step holds one through a child workflow, which is under a concurrency limit for that lock.

The child's type names the lock, and its id ends in the step's limit. It runs only once it has a permit, and the engine
ends it with its parent, so no lock outlives its run.
"""

HOLDER_TYPE_PREFIX = "perdure.lock/"
# The name of the concurrency limit. The name of a policy's limit has a colon, so none can be the same.
LIMIT_NAME = "lock"

_HOLDER_ID_PREFIX = "perdure.lock-"


def holder_id(unique: str, limit: int) -> str:
    return f"{_HOLDER_ID_PREFIX}{unique}-limit-{limit}"


def is_holder_id(workflow_id: str) -> bool:
    return workflow_id.startswith(_HOLDER_ID_PREFIX)


def limit_of(holder_id: str) -> int:
    """1 for an id that names no limit, since any client can start a workflow of a holder's type."""
    number = holder_id.rpartition("-limit-")[2]
    return max(int(number), 1) if number.isdecimal() else 1
