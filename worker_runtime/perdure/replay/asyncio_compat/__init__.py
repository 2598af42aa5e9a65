"""Deterministic replacements for asyncio's helpers, used inside workflows.

The standard ones follow set order, and take more or fewer turns of the loop from one Python version to the next.
Either would change the order of a workflow's commands. Histories depend on every turn here: change none.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from perdure.replay.asyncio_compat.groups import TaskGroup
from perdure.replay.asyncio_compat.locks import BoundedSemaphore, Condition, Semaphore
from perdure.replay.asyncio_compat.waiting import as_completed, gather, wait, wait_for

# Each replaces the function of its name in `asyncio.tasks`.
FUNCTIONS: list[Callable[..., Any]] = [gather, wait_for, wait, as_completed]
CLASSES: dict[type, type] = {
    asyncio.TaskGroup: TaskGroup,
    asyncio.Condition: Condition,
    asyncio.Semaphore: Semaphore,
    asyncio.BoundedSemaphore: BoundedSemaphore,
}
