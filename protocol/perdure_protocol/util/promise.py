"""Promises, so that a call which waits only for its commit or its reply needs no task."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, ParamSpec, TypeVar

from perdure_protocol.errors import CallError

Value = TypeVar("Value")
Next = TypeVar("Next")
Arguments = ParamSpec("Arguments")

# What to call on a value, what to call on an error, and what to call on either without changing it.
_Step = tuple[Callable[[Any], Any] | None, Callable[[BaseException], Any] | None, Callable[[Any], object] | None]

log = logging.getLogger(__name__)


class Promise(Generic[Value]):
    """An outcome to come, and the steps that it will pass through. It has one consumer, who may also await it.

    Unlike a future's callbacks, the steps run at once and in the context of whoever settles the promise. So settle a
    promise only when your own state is consistent, and read context variables before you add a step.
    """

    __slots__ = ("_error", "_pending", "_steps", "_value", "_waiter", "on_cancel", "on_discard", "settled")

    def __init__(self, on_cancel: Callable[[], object] | None = None) -> None:
        self.on_cancel = on_cancel
        # Called if the value has come, and the task that awaits it is cancelled before it can take it.
        self.on_discard: Callable[[], object] | None = None
        # True once it has been resolved, rejected or cancelled. Later attempts to settle it are ignored.
        self.settled = False
        # Unlike `settled`, this also covers the wait for a promise that a step has returned.
        self._pending = True
        self._steps: list[_Step] = []
        self._value: Any = None
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None

    def resolve(self, value: Value) -> None:
        if not self.settled:
            self.settled = True
            self._run(value, None)

    def reject(self, error: BaseException) -> None:
        if not self.settled:
            self.settled = True
            self._run(None, error)

    def cancel(self) -> None:
        """Stops the work, if it is under way. The remaining steps get a CancelledError."""
        if self._pending:
            on_cancel, self.on_cancel = self.on_cancel, None
            if on_cancel:
                on_cancel()
            self.reject(asyncio.CancelledError())

    def then(
        self,
        on_value: "Callable[[Value], Promise[Next] | Next]",
        on_error: "Callable[[BaseException], Promise[Next] | Next] | None" = None,
    ) -> "Promise[Next]":
        """Adds a step, whose result or exception replaces the outcome. Returns this same promise."""
        self._steps.append((on_value, on_error, None))
        if not self._pending:
            self._run(self._value, self._error)
        return self  # type: ignore[return-value]

    def catch(self, on_error: "Callable[[BaseException], Value | Promise[Value]]") -> "Promise[Value]":
        self._steps.append((None, on_error, None))
        if not self._pending:
            self._run(self._value, self._error)
        return self

    def always(self, observe: Callable[[BaseException | None], object]) -> "Promise[Value]":
        """Adds a step that is given the error, if there is one, and leaves the outcome as it is."""
        self._steps.append((None, None, observe))
        if not self._pending:
            self._run(self._value, self._error)
        return self

    def __await__(self) -> Generator[Any, None, Value]:
        if self._pending:
            self._waiter = self._waiter or asyncio.get_running_loop().create_future()
            try:
                yield from self._waiter
            except asyncio.CancelledError:
                if self._pending:
                    self.cancel()
                elif self.on_discard:
                    self.on_discard()
                raise
        if self._error is not None:
            raise self._error
        value: Value = self._value
        return value

    def _run(self, value: Any, error: BaseException | None) -> None:
        self.on_cancel = None
        steps = self._steps
        while steps:
            on_value, on_error, observe = steps.pop(0)
            try:
                if observe:
                    observe(error)
                elif error is None:
                    value = on_value(value) if on_value else value
                elif on_error:
                    value, error = on_error(error), None
            except (Exception, asyncio.CancelledError) as raised:
                value, error = None, raised
                is_last = not steps and self._pending and self._waiter is None
                if is_last and not isinstance(raised, CallError | asyncio.CancelledError):
                    log.exception("The last step of a promise failed")
            if type(value) is Promise:
                self._pending, self.on_cancel = True, value.cancel
                value.then(self._resume, self._resume_with_error)
                return
        self._pending, self._value, self._error = False, value, error
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _resume(self, value: object) -> None:
        self._run(value, None)

    def _resume_with_error(self, error: BaseException) -> None:
        self._run(None, error)


class Miss(Exception):
    """Raised by a plain function that needs something loaded, before it has changed anything.

    `load` must either raise or put an end to the miss, since the function is then called again.
    """

    def __init__(self, load: Callable[[], Awaitable[object]]) -> None:
        self.load = load


def resolved(value: Value) -> Promise[Value]:
    promise: Promise[Value] = Promise()
    promise.resolve(value)
    return promise


def rejected(error: BaseException) -> Promise[Any]:
    promise: Promise[Any] = Promise()
    promise.reject(error)
    return promise


def log_unexpected(error: BaseException) -> None:
    """The last step of a call that nobody waits for, and that may fail. Without it, a bug would leave no trace."""
    if not isinstance(error, CallError | asyncio.CancelledError):
        log.error("A call that nobody waits for failed", exc_info=error)


def as_promise(work: Awaitable[Value]) -> Promise[Value]:
    """Runs a coroutine in a task of its own, with a copy of the present context."""
    if isinstance(work, Promise):
        return work
    task = asyncio.ensure_future(work)
    promise: Promise[Value] = Promise(task.cancel)

    def settle(_: object) -> None:
        if task.cancelled():
            promise.cancel()
        elif error := task.exception():
            promise.reject(error)
        else:
            promise.resolve(task.result())

    task.add_done_callback(settle)
    return promise


def attempt(function: Callable[..., Awaitable[Value]], *arguments: object) -> Promise[Value]:
    """Calls a plain function or a coroutine function, and raises nothing. Only a miss or a coroutine takes a task."""
    try:
        work = function(*arguments)
    except Miss as miss:
        work = _after_miss(miss.load, function, arguments)
    except Exception as error:
        return rejected(error)
    return work if isinstance(work, Promise) else as_promise(work)


async def until_loaded(
    function: Callable[Arguments, Value], *arguments: Arguments.args, **options: Arguments.kwargs
) -> Value:
    """Lets a coroutine call a plain function that may raise Miss."""
    while True:
        try:
            return function(*arguments, **options)
        except Miss as miss:
            load = miss.load
        await load()


async def _after_miss(
    load: Callable[[], Awaitable[object]], function: Callable[..., Awaitable[Value]], arguments: tuple[object, ...]
) -> Value:
    await load()
    return await (await until_loaded(function, *arguments))
