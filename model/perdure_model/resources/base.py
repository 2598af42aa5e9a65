"""What every resource's fields are made of. A field's docstring is its text in `kubectl explain`."""

import re
from datetime import timedelta
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, GetJsonSchemaHandler, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import core_schema
from temporalio.api.common import v1 as common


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
        # As it does to the API server.
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def to_manifest(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class Duration(str):
    """A length of time as people write it: 500ms, 30s, 1h30m, 7d."""

    _UNIT_SECONDS = (("ms", 0.001), ("s", 1), ("m", 60), ("h", 3600), ("d", 86400))
    _PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)"
    PATTERN = f"^({_PART}){{1,5}}$"
    MAX = timedelta(days=36500)

    @classmethod
    def parse(cls, text: object) -> Self:
        """Raises ValueError."""
        if not isinstance(text, str) or not re.fullmatch(cls.PATTERN, text):
            raise ValueError(f"{text!r:.60} is not a duration such as 500ms, 30s, 1h30m or 7d")
        if cls(text).seconds > cls.MAX.total_seconds():
            raise ValueError(f"{text} is longer than 100 years")
        return cls(text)

    @property
    def seconds(self) -> float:
        units = dict(self._UNIT_SECONDS)
        return sum(float(number) * units[unit] for number, unit in re.findall(self._PART, self))

    @property
    def timedelta(self) -> timedelta:
        return timedelta(seconds=self.seconds)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.parse, serialization=core_schema.to_string_ser_schema())

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"type": "string", "pattern": cls.PATTERN}


class RetryPolicySpec(Model):
    """When to try again after a failure."""

    max_attempts: int = Field(default=3, ge=0, le=2**31 - 1)
    """The most attempts, the first included. 0 means no limit."""
    initial_interval: Duration = Duration("1s")
    """The wait before the second attempt."""
    backoff_coefficient: float = Field(default=2, ge=1)
    """What each wait is multiplied by to give the next."""
    max_interval: Duration | None = None
    """The longest wait. By default, 100 times the first."""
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
