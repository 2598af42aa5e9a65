"""Overrides methods of one CPython function or descriptor, by moving the object to a subclass of its own type.

The object keeps its identity, attributes and memory layout. So every reference to it follows, however early it was
taken, and code that inspects, pickles or patches it still finds what it expects. This is the only module that writes
to the interpreter's memory.
"""

import ctypes
import types
from typing import Any

_POINTER = ctypes.sizeof(ctypes.c_void_p)
# `ob_type` ends the header of every object. In a type, `ob_size` and 18 more fields then come before `tp_flags`.
_TYPE_OFFSET = object.__basicsize__ - _POINTER
_FLAGS_OFFSET = object.__basicsize__ + 19 * _POINTER
_BASETYPE_FLAG = 1 << 10


class _Inherited(str):
    """Every class has a `__module__` and a `__doc__`. This keeps them from hiding those of its instances."""

    base: type
    name: str

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else self._descriptor().__get__(instance)

    def __set__(self, instance: object, value: object) -> None:
        self._descriptor().__set__(instance, value)

    def _descriptor(self) -> Any:
        if self.name not in vars(self.base):
            raise AttributeError(f"{self.base.__name__!r} object has no attribute {self.name!r}")
        return vars(self.base)[self.name]


def subclass(base: type, **methods: Any) -> type:
    """A subclass of a function or descriptor type, which Python code cannot otherwise derive from."""
    namespace = {"__slots__": (), "__module__": _Inherited(base.__module__), "__doc__": _Inherited(), **methods}
    for name in ("__module__", "__doc__"):
        namespace[name].base, namespace[name].name = base, name
    # `copy` and `pickle` know functions by their exact type.
    namespace["__copy__"] = namespace["__deepcopy__"] = lambda self, memo=None: self
    if base is types.FunctionType:
        namespace["__reduce__"] = lambda self: self.__qualname__

    flags = ctypes.c_ulong.from_address(id(base) + _FLAGS_OFFSET)
    _check_layout(flags.value == base.__flags__)
    flags.value |= _BASETYPE_FLAG
    try:
        return type(base.__name__, (base,), namespace)
    finally:
        flags.value &= ~_BASETYPE_FLAG


def retype(instance: object, kind: type) -> None:
    slot = ctypes.c_void_p.from_address(id(instance) + _TYPE_OFFSET)
    _check_layout(slot.value == id(type(instance)) and kind.__basicsize__ == type(instance).__basicsize__)
    # An instance of a class that Python code made holds a reference to it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kind))
    slot.value = id(kind)


def clear_caches(kind: type) -> None:
    """Makes call sites that the interpreter has specialized for this class look at its methods again."""
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _check_layout(as_expected: bool) -> None:
    if not as_expected:
        raise RuntimeError("Perdure cannot run workflows on this Python. Use CPython 3.11 to 3.14.")
