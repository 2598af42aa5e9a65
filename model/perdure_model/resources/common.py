"""The parts that all resource kinds share: metadata and conditions."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field, model_validator

from perdure_model.base import Model
from perdure_protocol.limits import NAME_BYTES
from perdure_protocol.names import DEFAULT_NAMESPACE

GROUP = "perdure.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

Name = Annotated[str, Field(min_length=1, max_length=NAME_BYTES)]
Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]

_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_LABEL_PART = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"


class ValidationRule(NamedTuple):
    """A CEL rule that the API server checks on apply. A model lists its own in `RULES`."""

    rule: str
    message: str


def _matching(pattern: str, max_length: int, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if len(text) > max_length or not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r:.80} must be {what}")
        return text

    return AfterValidator(check)


ResourceName = Annotated[str, _matching(_SUBDOMAIN, 253, "up to 253 lowercase letters, digits, '-' and '.'")]
_NamePrefix = Annotated[str, _matching(f"{_SUBDOMAIN}-*", 253, "lowercase letters, digits, '-' and '.'")]
_Namespace = Annotated[str, _matching(_DNS_LABEL, 63, "up to 63 lowercase letters, digits and '-'")]
_LabelKey = Annotated[
    str, _matching(f"({_SUBDOMAIN}/)?{_LABEL_PART}", 317, "a label key such as team or example.com/team")
]
_AnnotationKey = Annotated[
    str, _matching(f"(?i:{_SUBDOMAIN}/)?{_LABEL_PART}", 317, "an annotation key such as note or example.com/note")
]
_LabelValue = Annotated[str, _matching(f"({_LABEL_PART})?", 63, "up to 63 letters, digits, '-', '_' and '.'")]


class Tags(Model):
    """Labels and annotations."""

    labels: dict[_LabelKey, _LabelValue] = Field(default_factory=dict)
    """Labels. A run can be found by them, as key=value in the search attribute PerdureLabels."""
    annotations: dict[_AnnotationKey, str] = Field(default_factory=dict)
    """Annotations."""


class Metadata(Tags):
    """The metadata fields that users set."""

    name: ResourceName | None = None
    generate_name: _NamePrefix | None = None
    namespace: _Namespace = DEFAULT_NAMESPACE

    @model_validator(mode="after")
    def _is_named(self) -> "Metadata":
        if not (self.name or self.generate_name):
            raise ValueError("name is required")
        return self


class StatusCondition(Model):
    """One aspect of the resource's state."""

    type: str
    """The type of the condition."""
    status: Literal["True", "False"]
    """Whether the condition is true."""
    reason: str
    """The cause, in one word that programs can rely on."""
    message: str = ""
    """The cause, as a human-readable message."""
    last_transition_time: Time
    """When `status` last changed."""
    observed_generation: int
    """The generation of the resource that this describes."""


class Status(Model):
    observed_generation: int = -1
    """The generation of the resource that the operator last acted on."""
    conditions: list[StatusCondition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The state, as `kubectl wait --for=condition=...` reads it."""


def exactly_one(model: Model, *fields: str) -> None:
    """Raises ValueError unless one of the fields is set."""
    if sum(getattr(model, field) is not None for field in fields) != 1:
        names = [str(type(model).model_fields[field].alias) for field in fields]
        raise ValueError(f"set exactly one of {', '.join(names[:-1])} and {names[-1]}")
