"""Gives a standard function or class another body inside workflows, however it was imported.

Outside a workflow, and so in every activity, each behaves as before.
"""

import ctypes
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import pydantic

from perdure.replay.loop import WorkflowLoop, running_loop

Function = Callable[..., Any]

_IMMUTABLE_TYPE = 1 << 8


def _plain(*args: Any, _choose: Any = None, **kwargs: Any) -> Any:
    return _choose()(*args, **kwargs)


async def _awaiting(*args: Any, _choose: Any = None, **kwargs: Any) -> Any:
    return await _choose()(*args, **kwargs)


def divert_function(function: Any, inside: Function) -> Function:
    """Changes the function object itself, so every reference to it follows. Returns a copy of what it was."""
    outside = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    outside.__kwdefaults__ = function.__kwdefaults__
    trampoline = (_awaiting if inspect.iscoroutinefunction(function) else _plain).__code__
    function.__code__ = trampoline.replace(co_name=function.__name__, co_freevars=function.__code__.co_freevars)
    function.__defaults__ = None
    function.__kwdefaults__ = {"_choose": lambda: inside if type(running_loop()) is WorkflowLoop else outside}
    function.__wrapped__ = outside
    return outside


def divert_class(kind: Any, inside: type) -> None:
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(inside if cls is kind and type(running_loop()) is WorkflowLoop else cls)

    kind.__new__ = staticmethod(new)


def set_on_builtin_type(kind: type, name: str, value: object) -> None:
    gc.get_referents(kind.__dict__)[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


class Diverted:
    """Stands in for a function written in C. Like one, it does not become a method when a class holds it."""

    def __init__(self, module: types.ModuleType, name: str, inside: Function) -> None:
        self.outside: Function = getattr(module, name)
        self._inside = inside
        functools.update_wrapper(self, self.outside)
        self.__module__, self.__qualname__ = module.__name__, name
        setattr(module, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if type(running_loop()) is WorkflowLoop:
            return self._inside(self.outside, *args, **kwargs)
        return self.outside(*args, **kwargs)

    # As in `os.stat in os.supports_fd`.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self.outside

    def __hash__(self) -> int:
        return hash(self.outside)

    def __reduce__(self) -> str:
        return self.__qualname__


def rebind(replacements: Mapping[Any, Function]) -> None:
    """Replaces references to C functions that were taken earlier, outside the standard library."""

    def swap(value: Any) -> Any:
        return replacements.get(value, value) if type(value) is types.BuiltinFunctionType else value

    models = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in sys.stdlib_module_names or not issubclass(type(module), types.ModuleType):
            continue
        namespace = object.__getattribute__(module, "__dict__")
        for key, value in list(namespace.items()):
            if swap(value) is not value:
                namespace[key] = swap(value)
            elif type(value) is types.FunctionType:
                _rebind_in_function(value, swap)
            elif issubclass(type(value), type) and vars(value).get("__module__") == name:
                _rebind_in_class(value, swap)
                if pydantic.BaseModel in value.__mro__[1:]:
                    models.append(value)
    _rebuild_models(models, swap)


def _rebind_in_class(kind: Any, swap: Function) -> None:
    for key, value in list(vars(kind).items()):
        if swap(value) is not value and kind.__flags__ & _IMMUTABLE_TYPE == 0:
            setattr(kind, key, swap(value))
        elif type(value) is types.FunctionType:
            _rebind_in_function(value, swap)


def _rebuild_models(models: list[type[pydantic.BaseModel]], swap: Function) -> None:
    """A model's compiled validator holds its default factories, and those of the models within it."""
    rebuilt: list[str] = []
    for model in models:
        stale = False
        for field in model.model_fields.values():
            factory, field.default_factory = field.default_factory, swap(field.default_factory)
            stale |= factory is not field.default_factory or any(name in repr(field.annotation) for name in rebuilt)
        if stale:
            model.model_rebuild(force=True, raise_errors=False)
            rebuilt.append(model.__name__)


def _rebind_in_function(function: types.FunctionType, swap: Function) -> None:
    if function.__defaults__:
        function.__defaults__ = tuple(map(swap, function.__defaults__))
    if function.__kwdefaults__:
        function.__kwdefaults__ = {key: swap(value) for key, value in function.__kwdefaults__.items()}
    # Where a dataclass keeps its default factories.
    for cell in function.__closure__ or ():
        try:
            if swap(cell.cell_contents) is not cell.cell_contents:
                cell.cell_contents = swap(cell.cell_contents)
        except ValueError:
            continue
