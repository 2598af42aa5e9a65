"""Values to and from the payloads that Temporal's SDKs read, by type hint."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NewType

from google.protobuf.internal.containers import MessageMap
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError
from temporalio.api.common.v1 import Payload, Payloads

_JSON = Payload(metadata={"encoding": b"json/plain"})
_BYTES = Payload(metadata={"encoding": b"binary/plain"})
_NULL = Payload(metadata={"encoding": b"binary/null"})

_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")
_SERIALIZING: dict[str, Any] = {"warnings": "error", "by_alias": True, "round_trip": True}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class PayloadError(TypeError):
    """A value does not fit its type hint, or has no JSON form."""


class Codec:
    """Converts values of one type. A `Payload` passes through as it is."""

    def __init__(self, hint: Any) -> None:
        self._raw = hint is Payload
        self._scalar = hint if hint is int or hint is bool or hint is str else None
        self._name = hint.__name__ if isinstance(hint, type) else str(hint)
        try:
            # Behind a NewType, dataclasses and typed dicts take this configuration too.
            adapter = TypeAdapter[Any](Any if self._raw else typing.cast(Any, NewType)("Value", hint), config=_CONFIG)
        except PydanticUserError as error:
            raise PayloadError(f"{self._name} cannot be sent as JSON: {error.message}") from None
        self._serializer = adapter.serializer
        self._validator = adapter.validator

    def encode(self, value: object, into: Payload) -> None:
        if value is None:
            into.CopyFrom(_NULL)
        elif isinstance(value, bytes):
            into.CopyFrom(_BYTES)
            into.data = value
        elif isinstance(value, Payload):
            into.CopyFrom(value)
        else:
            into.CopyFrom(_JSON)
            try:
                # For a scalar, the options cost ten times what the rest does.
                options = {} if type(value) is self._scalar else _SERIALIZING
                into.data = self._serializer.to_json(value, **options)
            except PydanticSerializationError:
                into.data = self._coerced(value)

    def decode(self, payload: Payload) -> Any:
        if self._raw:
            return payload
        encoding = payload.metadata.get("encoding", b"")
        try:
            if encoding == b"json/plain" or encoding == b"json/protobuf":
                return self._validator.validate_json(payload.data)
            if encoding == b"binary/null":
                return self._validator.validate_python(None)
            if encoding == b"binary/plain":
                return self._validator.validate_python(payload.data)
        except ValidationError as error:
            raise self._misfit(error) from None
        raise PayloadError(f"Cannot read a payload whose encoding is {encoding!r:.60}.")

    def decode_first(self, payloads: Payloads) -> Any:
        """A result. Other languages' SDKs send no payload for none."""
        held = payloads.payloads
        return self.decode(held[0] if held else _NULL)

    def _coerced(self, value: object) -> bytes:
        try:
            return self._serializer.to_json(self._validator.validate_python(value), **_SERIALIZING)
        except ValidationError as error:
            raise self._misfit(error) from None
        except PydanticSerializationError as error:
            raise PayloadError(f"A {type(value).__name__} cannot be sent as JSON: {error}") from None

    def _misfit(self, error: ValidationError) -> PayloadError:
        problems = (
            ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
            for problem in error.errors()[:5]
        )
        return PayloadError(f"The value is not a valid {self._name}: {'; '.join(problems)}")


@lru_cache(maxsize=1024)
def _cached_codec(hint: Any, spelling: str) -> Codec:
    return Codec(hint)


def codec(hint: Any) -> Codec:
    try:
        hash(hint)
    except TypeError:
        return Codec(hint)
    # Unions are equal whatever their order, which matters to pydantic, so the spelling is part of the key.
    return _cached_codec(hint, repr(hint))


ANY = Codec(Any)


def encode_map(values: Mapping[str, object], into: MessageMap[str, Payload]) -> None:
    for name, value in values.items():
        ANY.encode(value, into[name])


def decode_map(fields: Mapping[str, Payload]) -> dict[str, Any]:
    return {name: ANY.decode(fields[name]) for name in sorted(fields)}


def encode_all(values: Sequence[object], into: Payloads) -> None:
    for value in values:
        ANY.encode(value, into.payloads.add())


def decode_all(payloads: Payloads) -> list[Any]:
    return [ANY.decode(payload) for payload in payloads.payloads]


class Signature:
    """The types of a call's arguments and result. Arguments travel by position."""

    def __init__(self, name: str, takes: Sequence[Any] | None = None, returns: Any = Any) -> None:
        self.name = name
        self._takes = takes
        self._returns = returns

    @cached_property
    def result(self) -> Codec:
        return codec(self._returns)

    @cached_property
    def _arguments(self) -> tuple[list[Codec], int, Codec | None]:
        """Codecs for the named arguments, how many of those are required, and the codec for any more."""
        if self._takes is None:
            return [], 0, ANY
        return [codec(hint) for hint in self._takes], len(self._takes), None

    def check(self) -> None:
        """Raises now what a first call would raise about the type hints."""
        _ = self._arguments, self.result

    def positional(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        raise TypeError(f"{self.name} takes its arguments by position.")

    def encode(self, args: Sequence[object], into: Payloads) -> None:
        payloads = into.payloads
        for each, value in zip(self._codecs(len(args)), args, strict=False):
            each.encode(value, payloads.add())

    def decode(self, payloads: Payloads) -> list[Any]:
        held = payloads.payloads
        return [each.decode(payload) for each, payload in zip(self._codecs(len(held)), held, strict=False)]

    def _codecs(self, count: int) -> list[Codec]:
        named, required, rest = self._arguments
        if required <= count <= len(named):
            return named
        if count < required or rest is None:
            expected = f"at least {required}" if count < required else f"at most {len(named)}"
            raise PayloadError(f"{self.name} was given {count} arguments, and takes {expected}.")
        return named + [rest] * (count - len(named))


class FunctionSignature(Signature):
    """Reads a function's hints at first use, so that they may name types that are defined later."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name)
        self._function = function
        self._signature = inspect.signature(function)
        for parameter in self._signature.parameters.values():
            if parameter.kind is parameter.KEYWORD_ONLY or parameter.kind is parameter.VAR_KEYWORD:
                raise TypeError(f"{name} cannot take `{parameter.name}` by keyword only: arguments travel by position.")

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self._function, include_extras=True)

    @cached_property
    def result(self) -> Codec:
        return codec(self._hints.get("return", Any))

    @cached_property
    def _arguments(self) -> tuple[list[Codec], int, Codec | None]:
        named, required, rest = [], 0, None
        for parameter in self._signature.parameters.values():
            each = codec(self._hints.get(parameter.name, Any))
            if parameter.kind in _POSITIONAL:
                named.append(each)
                required += parameter.default is parameter.empty
            else:
                rest = each
        return named, required, rest

    def positional(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args
