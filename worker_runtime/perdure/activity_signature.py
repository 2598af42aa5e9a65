"""An activity's signature, in which keyword-only arguments travel by position too, after the others."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from perdure.payloads import FunctionSignature


class ActivitySignature(FunctionSignature):
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._declared = inspect.signature(function)
        parameters = self._declared.parameters.values()
        self._keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        # After `*args` they would have no fixed position.
        is_fixed = all(each.kind is not each.VAR_POSITIONAL for each in parameters)
        super().__init__(name, function, keyword_only=is_fixed)

    def positional(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        if not self._keywords:
            return super().positional(args, kwargs)
        bound = self._declared.bind(*args, **kwargs)
        last = next(reversed(bound.arguments))
        bound.apply_defaults()
        return tuple(bound.arguments.values())[: list(bound.arguments).index(last) + 1]

    def by_position(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, to be called with the arguments as they travel."""
        if not self._keywords:
            return function
        count = len(self._declared.parameters) - len(self._keywords)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return function(*args[:count], **dict(zip(self._keywords, args[count:], strict=False)))

        return call
