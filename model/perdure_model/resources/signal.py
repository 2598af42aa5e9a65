"""WorkflowSignal: one message to a running workflow."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from perdure_model.base import Duration, Model
from perdure_model.resources.common import Name, ResourceName, Status, Time, ValidationRule, exactly_one
from perdure_model.resources.execution import Arguments
from perdure_protocol.limits import NAME_BYTES


class ExecutionRef(Model):
    """A WorkflowExecution in the same namespace."""

    name: ResourceName = Field(min_length=1, max_length=NAME_BYTES)
    """Its name."""


class SignalSpec(Arguments):
    """What to send, and to whom. It cannot change."""

    RULES: ClassVar[list[ValidationRule]] = [
        ValidationRule(
            "has(self.executionRef) != has(self.workflowId)", "set exactly one of executionRef and workflowId"
        ),
    ]

    execution_ref: ExecutionRef | None = None
    """The WorkflowExecution to signal."""
    workflow_id: Name | None = None
    """The id of the workflow to signal, however it was started."""
    signal_name: Name
    """The name that the workflow waits for."""
    deduplication_key: str | None = Field(default=None, min_length=1, max_length=253)
    """Of the signals that share a key, a workflow receives only the first."""
    wait_for_target: Duration = Duration("1h")
    """How long after the signal's creation its target may start. After that, the signal expires."""

    @model_validator(mode="after")
    def _names_one_target(self) -> Self:
        exactly_one(self, "execution_ref", "workflow_id")
        return self


class SignalStatus(Status):
    """Whether the signal arrived. The conditions are Delivered, Ready and Stalled."""

    phase: Literal["Pending", "Delivered", "Failed"] | None = None
    """The state in one word."""
    workflow_id: str | None = None
    """The id of the target workflow."""
    run_id: str | None = None
    """The first run of that workflow. The signal never goes to a later workflow with the same id."""
    sequence: str | None = None
    """The resource version at creation, which orders signals that were created in the same second."""
    delivery_time: Time | None = None
    """When the engine recorded the signal."""
