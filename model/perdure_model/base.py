"""The base model and field types that resources and definitions share. `kubectl explain` shows field docstrings."""

import re
from datetime import timedelta
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, GetJsonSchemaHandler, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import core_schema
from temporalio.api.common import v1 as common

from perdure_protocol.util.go_duration import MANIFEST_DURATION_PATTERN, duration_terms
from perdure_protocol.util.units import SECOND


class Model(BaseModel):
    """camelCase in manifests, with no unknown fields and no coercion between types."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        strict=True,
        frozen=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        # The API server also treats a null field as absent.
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def to_manifest(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class Duration(str):
    """A duration in a manifest, kept as it was written: 500ms, 30s, 1h30m, 7d."""

    MAX = timedelta(days=36500)

    @classmethod
    def parse(cls, text: object) -> Self:
        """Raises ValueError."""
        if not isinstance(text, str) or not re.fullmatch(MANIFEST_DURATION_PATTERN, text):
            raise ValueError(f"{text!r:.60} is not a duration such as 500ms, 30s, 1h30m or 7d")
        if cls(text).seconds > cls.MAX.total_seconds():
            raise ValueError(f"{text} is longer than 100 years")
        return cls(text)

    @property
    def seconds(self) -> float:
        # Summed as floats, not as exact nanoseconds: open runs replay timers that were computed this way.
        return sum(float(number) * (unit / SECOND) for number, unit in duration_terms(self))

    @property
    def timedelta(self) -> timedelta:
        return timedelta(seconds=self.seconds)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.parse, serialization=core_schema.to_string_ser_schema())

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"type": "string", "pattern": MANIFEST_DURATION_PATTERN}


class RetryPolicySpec(Model):
    """When to try again after a failure."""

    max_attempts: int = Field(default=3, ge=0, le=2**31 - 1)
    """The maximum number of attempts, including the first. 0 means no limit."""
    initial_interval: Duration = Duration("1s")
    """The backoff before the second attempt."""
    backoff_coefficient: float = Field(default=2, ge=1)
    """The factor by which the backoff grows after each attempt."""
    max_interval: Duration | None = None
    """The maximum backoff. By default, 100 times initialInterval."""
    non_retryable_errors: list[str] = Field(default_factory=list)
    """Types of error, such as ValueError, that are never retried."""

    def to_proto(self) -> common.RetryPolicy:
        policy = common.RetryPolicy(
            maximum_attempts=self.max_attempts,
            backoff_coefficient=self.backoff_coefficient,
            non_retryable_error_types=self.non_retryable_errors,
        )
        policy.initial_interval.FromTimedelta(self.initial_interval.timedelta)
        if self.max_interval:
            policy.maximum_interval.FromTimedelta(self.max_interval.timedelta)
        return policy
