"""The JSON forms of pydantic-ai's messages, arguments and results."""

import functools
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai.durable_exec import DurabilityCodec

Json = dict[str, Any]

_adapter = functools.cache(TypeAdapter[Any])


class _JsonForms(DurabilityCodec):
    """Unlike pydantic-ai's `JSON_CODEC`, it writes aliases, by which tools take fields and models are shown them."""

    def dump(self, tp: Any, value: Any) -> Any:
        return _adapter(tp).dump_python(value, mode="json", by_alias=True)

    def load(self, tp: Any, payload: Any) -> Any:
        return _adapter(tp).validate_python(payload)


JSON_FORMS = _JsonForms()
