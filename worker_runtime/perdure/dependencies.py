"""What activities share, such as a pool: opened once for each worker, and found by its type."""

import contextlib
import inspect
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from perdure.activity_context import current_attempt

Value = TypeVar("Value")


class Provider:
    """A function that makes a dependency. Its parameters take, by their hints, dependencies that were opened before."""

    def __init__(self, kind: type, function: Callable[..., Any]) -> None:
        self.kind = kind
        self.function = function

    def __repr__(self) -> str:
        return f"<provider of {self.kind.__name__}>"

    async def open(self, opened: dict[type, Any], cleanup: contextlib.AsyncExitStack) -> Any:
        function, arguments = self.function, self._arguments(opened)
        if inspect.isasyncgenfunction(function):
            manager = contextlib.asynccontextmanager(function)(**arguments)
            value = await manager.__aenter__()
            # The code after the `yield` runs whatever ends the worker, so it needs no `finally`.
            cleanup.push_async_callback(manager.__aexit__, None, None, None)
        elif inspect.isgeneratorfunction(function):
            plain_manager = contextlib.contextmanager(function)(**arguments)
            value = plain_manager.__enter__()
            cleanup.callback(plain_manager.__exit__, None, None, None)
        elif inspect.iscoroutinefunction(function):
            value = await function(**arguments)
        else:
            value = function(**arguments)
        return value

    def _arguments(self, opened: dict[type, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters.values()
        required = [each.name for each in parameters if each.default is each.empty]
        hints = typing.get_type_hints(self.function) if required else {}
        for name in required:
            if hints.get(name) not in opened:
                raise TypeError(
                    f"The provider of {self.kind.__name__} takes `{name}`, but no provider before it gives that type."
                )
        return {name: opened[hints[name]] for name in required}


def provides(kind: type) -> Callable[[Callable[..., Any]], Provider]:
    """Makes a function the provider of a type. It returns the value, or yields it and then closes it."""
    if not isinstance(kind, type):
        raise TypeError("provides() takes the class that is provided, as in @perdure.provides(Pool).")
    return lambda function: Provider(kind, function)


def dependency(kind: type[Value]) -> Value:
    """The worker's value of this type. It works in an activity, on the event loop or on a thread."""
    if (attempt := current_attempt.get()) is None:
        raise RuntimeError("dependency() works only inside an activity that a worker is running.")
    if kind not in attempt._dependencies:
        known = ", ".join(each.__name__ for each in attempt._dependencies) or "none"
        raise LookupError(f"The worker has no provider of {kind.__name__}. It has: {known}.")
    value: Value = attempt._dependencies[kind]
    return value


def by_type(providers: Iterable[Provider]) -> dict[type, Provider]:
    found: dict[type, Provider] = {}
    for each in providers:
        if not isinstance(each, Provider):
            raise TypeError(f"{each!r} is not a function with @perdure.provides.")
        if found.setdefault(each.kind, each) is not each:
            raise ValueError(f"There is more than one provider of {each.kind.__name__}.")
    return found


async def open_all(providers: Iterable[Provider], cleanup: contextlib.AsyncExitStack) -> dict[type, Any]:
    opened: dict[type, Any] = {}
    for provider in providers:
        opened[provider.kind] = await provider.open(opened, cleanup)
    return opened
