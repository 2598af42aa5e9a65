"""Gives standard functions another body inside workflows, however they were imported.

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
# By the module, class or object that defines a function, and its name there. A body gets the original function, and
# then the caller's arguments.
Patches = Mapping[tuple[Any, str], Function]


def patch(diversions: Patches) -> None:
    """Finds each function by where it was defined, since freezegun or a mock may have taken its name for now."""
    functions: dict[tuple[int, str], Function] = {}
    for (owner, name), body in diversions.items():
        member = vars(owner).get(name)
        if type(member) is types.MethodDescriptorType:
            _divert_method(member, body)
        elif type(member) is types.ClassMethodDescriptorType:
            _divert_class_method(member, body)
        elif isinstance(owner, type):
            functions[id(vars(sys.modules[owner.__module__])), f"{owner.__qualname__}.{name}"] = body
        else:
            # A C function knows the object that it is bound to, and a Python function its globals.
            functions[id(owner), name] = functions[id(vars(owner)), name] = body

    for each in _all_objects():
        kind: Any = type(each)
        if kind is types.FunctionType:
            found = functions.get((id(each.__globals__), each.__qualname__))
        elif kind is types.BuiltinFunctionType:
            found = functions.get((id(each.__self__), each.__name__)) or _class_method_body(each, diversions)
        else:
            continue
        if found:
            retype(each, _diverted_type(kind, found))
    for owner, _ in diversions:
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


def _class_method_body(bound: Any, diversions: Patches) -> Function | None:
    """For a reference such as `default_factory=datetime.now`, which is bound to its class already."""
    if not issubclass(type(bound.__self__), type):
        return None
    for kind in bound.__self__.__mro__:
        if type(kind) is type and (kind, bound.__name__) in diversions:
            return diversions[kind, bound.__name__]
    return None


@functools.cache
def _diverted_type(base: Any, body: Function) -> type:
    return subclass(base, __call__=_chooser(base, body))


def _chooser(base: Any, body: Function) -> property:
    """`__call__` as a property returns before the call, so it leaves no frame in a traceback or under a warning."""
    bind = vars(base)["__call__"].__get__

    # The defaults outlive this module's globals, which are cleared while finalizers may still read a clock.
    def choose(function: Any, running_loop: Any = running_loop, workflow_loop: type = WorkflowLoop) -> Any:
        return functools.partial(body, bind(function)) if type(running_loop()) is workflow_loop else bind(function)

    return property(choose)


def _divert_method(descriptor: Any, body: Function) -> None:
    base: Any = types.MethodDescriptorType

    def get(descriptor: Any, instance: object, owner: type | None = None) -> Any:
        if instance is not None and type(running_loop()) is WorkflowLoop:
            return types.MethodType(descriptor, instance)
        return base.__get__(descriptor, instance, owner)

    retype(descriptor, subclass(base, __call__=_chooser(base, body), __get__=get))


def _divert_class_method(descriptor: Any, body: Function) -> None:
    base: Any = types.ClassMethodDescriptorType
    bound_type = _diverted_type(types.BuiltinFunctionType, body)

    @functools.lru_cache
    def bind(owner: Any) -> Any:
        bound = base.__get__(descriptor, None, owner)
        retype(bound, bound_type)
        return bound

    def get(descriptor: Any, instance: object, owner: Any = None) -> Any:
        owner = owner or type(instance)
        return bind(owner)

    retype(descriptor, subclass(base, __get__=get))
