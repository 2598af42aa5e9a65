"""An engine inside the test's own process, on which time is skipped."""

from perdure.testing.environment import Environment

__all__ = ["Environment"]
