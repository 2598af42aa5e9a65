"""Wraps standard functions inside workflows, however they were imported.

No name is rebound, so outside a workflow each is the same object as before and runs the same code.
"""

import functools
import gc
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from perdure.replay.determinism.retyping import clear_caches, retype, subclass
from perdure.replay.loop import WorkflowLoop, running_loop

Function = Callable[..., Any]
# By the module, class or object that defines a function, and its name there. A wrapper gets the original function, and
# then the caller's arguments.
Patches = Mapping[tuple[Any, str], Function]


def patch(patches: Patches) -> None:
    """Finds each function by where it was defined, since freezegun or a mock may have taken its name for now."""
    functions: dict[tuple[int, str], Function] = {}
    for (owner, name), wrapper in patches.items():
        member = vars(owner).get(name)
        if type(member) is types.MethodDescriptorType:
            _patch_method(member, wrapper)
        elif type(member) is types.ClassMethodDescriptorType:
            _patch_class_method(member, wrapper)
        elif isinstance(owner, type):
            functions[id(vars(sys.modules[owner.__module__])), f"{owner.__qualname__}.{name}"] = wrapper
        else:
            # A C function knows the object that it is bound to, and a Python function its globals.
            functions[id(owner), name] = functions[id(vars(owner)), name] = wrapper

    for each in _all_objects():
        kind: Any = type(each)
        if kind is types.FunctionType:
            found = functions.get((id(each.__globals__), each.__qualname__))
        elif kind is types.BuiltinFunctionType:
            found = functions.get((id(each.__self__), each.__name__)) or _class_method_wrapper(each, patches)
        else:
            continue
        if found:
            retype(each, _patched_type(kind, found))
    for owner, _ in patches:
        if isinstance(owner, type):
            clear_caches(owner)


def _all_objects() -> Iterable[Any]:
    objects = gc.get_objects()
    # The collector does not list what `gc.freeze()` has set aside, as servers that fork do.
    if not any(each is sys.modules for each in objects):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return objects


def _class_method_wrapper(bound: Any, patches: Patches) -> Function | None:
    """For a reference such as `default_factory=datetime.now`, which is bound to its class already."""
    if not issubclass(type(bound.__self__), type):
        return None
    for kind in bound.__self__.__mro__:
        if type(kind) is type and (kind, bound.__name__) in patches:
            return patches[kind, bound.__name__]
    return None


@functools.cache
def _patched_type(base: Any, wrapper: Function) -> type:
    return subclass(base, __call__=_dispatcher(base, wrapper))


def _dispatcher(base: Any, wrapper: Function) -> property:
    """`__call__` as a property returns before the call, so it leaves no frame in a traceback or under a warning."""
    bind = vars(base)["__call__"].__get__

    # The defaults outlive this module's globals, which are cleared while finalizers may still read a clock.
    def choose(function: Any, running_loop: Any = running_loop, workflow_loop: type = WorkflowLoop) -> Any:
        return functools.partial(wrapper, bind(function)) if type(running_loop()) is workflow_loop else bind(function)

    return property(choose)


def _patch_method(descriptor: Any, wrapper: Function) -> None:
    base: Any = types.MethodDescriptorType

    def get(descriptor: Any, instance: object, owner: type | None = None) -> Any:
        if instance is not None and type(running_loop()) is WorkflowLoop:
            return types.MethodType(descriptor, instance)
        return base.__get__(descriptor, instance, owner)

    retype(descriptor, subclass(base, __call__=_dispatcher(base, wrapper), __get__=get))


def _patch_class_method(descriptor: Any, wrapper: Function) -> None:
    base: Any = types.ClassMethodDescriptorType
    bound_type = _patched_type(types.BuiltinFunctionType, wrapper)

    @functools.lru_cache
    def bind(owner: Any) -> Any:
        bound = base.__get__(descriptor, None, owner)
        retype(bound, bound_type)
        return bound

    def get(descriptor: Any, instance: object, owner: Any = None) -> Any:
        owner = owner or type(instance)
        return bind(owner)

    retype(descriptor, subclass(base, __get__=get))
