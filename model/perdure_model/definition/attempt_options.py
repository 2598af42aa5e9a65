"""The fields that most step kinds share."""

from perdure_model.base import Duration, Model, RetryPolicySpec


class StepRetry(RetryPolicySpec):
    """When to try a step again after a failure."""

    when: str | None = None
    """An expression that must hold for another attempt. It sees error (message, type and exitCode), attempt and
    attemptDuration, and whatever the step sees."""


class StepDefaults(Model):
    """What each activity, job and script step has, unless it sets its own."""

    timeout: Duration | None = None
    """The time limit for one attempt."""
    retry: RetryPolicySpec | None = None
    """When to try again."""


class AttemptOptions(Model):
    timeout: Duration | None = None
    """The time limit for one attempt. By default, 5m for activity and http, and no limit for the rest."""
    retry: StepRetry | None = None
    """When to try again. By default, activity and http have three attempts, and the rest have one."""
