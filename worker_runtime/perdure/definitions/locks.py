"""Locks and semaphores around a step. `perdure_protocol.locks` says how the engine grants them."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

from perdure import context
from perdure.definitions.cancel_scope import CancelScope, raise_if_cancelled, shielded
from perdure.definitions.errors import STEP_ERRORS
from perdure.definitions.run_state import Item, RunState
from perdure.failures import AlreadyStarted, ApplicationError, Failure
from perdure.messages import Signal
from perdure.workflows import Child, workflow, workflow_named
from perdure_model.definition.compiled import CompiledLock, is_lock_limit
from perdure_model.definition.model import MAX_PARALLEL
from perdure_protocol import locks

MAX_NAME_BYTES = 500


@workflow(name=locks.HOLDER_TYPE_PREFIX)
async def hold_lock() -> None:
    """It has the lock as soon as it runs, and holds it until its parent cancels it."""
    info = context.info()
    if not info.parent_id:
        raise ApplicationError("Only a definition's step can hold a lock.", non_retryable=True)
    with contextlib.suppress(asyncio.CancelledError):
        await Signal[None](info.workflow_id).send(info.parent_id, None)
        await asyncio.get_running_loop().create_future()


class _LockLost(ApplicationError):
    def __init__(self, name: str) -> None:
        super().__init__(f"The workflow that held the lock {name} for this step was ended.", type="LockLost")


async def with_lock(run: RunState, item: Item, lock: CompiledLock, body: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    name = run.evaluator.payload(lock.name, item.variables)
    if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise ApplicationError(f"A lock's name must have from 1 to {MAX_NAME_BYTES} bytes.", type="InvalidName")
    limit = run.evaluator.payload(lock.limit, item.variables)
    if not is_lock_limit(limit):
        message = f"A lock's limit must be a whole number from 1 to {MAX_PARALLEL}, not {limit!r:.80}."
        raise ApplicationError(message + (" Use int()." if isinstance(limit, str) else ""), type="InvalidLimit")
    around = item.around
    if name in around.locks:
        return await body()
    item.around = around._replace(pinned=True, locks=around.locks | {name})
    async with run.throttle.pinned(already=around.pinned):
        while True:
            origin = run.lineage.origin_run_id
            try:
                return await _while_holding(run, item, name, limit, body)
            except (_LockLost, AlreadyStarted):
                if run.lineage.origin_run_id == origin:
                    raise
            # After a reset or a rerun, the holder was the earlier run's. The step begins again, with a new holder.
            item.progress = {"started": item.progress.get("started", False)}


async def _while_holding(
    run: RunState, item: Item, name: str, limit: int, body: Callable[[], Coroutine[Any, Any, Any]]
) -> Any:
    id = locks.holder_id(uuid.uuid4().hex, limit)
    granted = Signal[None](id)

    async def when_granted() -> Any:
        with run.reporter.waiting(item.row, "Lock", f"Waiting for the lock {name}"):
            await granted.receive()
        return await body()

    holder = await workflow_named(locks.HOLDER_TYPE_PREFIX + name, id=id, summary=item.path).start()
    tasks = CancelScope()
    work = tasks.spawn(when_granted())
    holder_ended = asyncio.create_task(_end_of(holder))
    holder_ended.add_done_callback(lambda _: tasks.stop())
    try:
        await tasks.join()
    except (*STEP_ERRORS, asyncio.CancelledError):
        await _release(holder, granted)
        raise
    await _release(holder, granted)
    if work.cancelled():
        raise _LockLost(name)
    return work.result()


async def _release(holder: Child[Any], granted: Signal[None]) -> None:
    holder.cancel()
    await shielded(_end_of(holder))
    granted.drain()
    raise_if_cancelled()


async def _end_of(holder: Child[Any]) -> None:
    with contextlib.suppress(Failure):
        await holder.result()
