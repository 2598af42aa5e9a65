"""Moved to `perdure_model.base`."""

from perdure_model.base import RetryPolicySpec

__all__ = ["RetryPolicySpec"]
