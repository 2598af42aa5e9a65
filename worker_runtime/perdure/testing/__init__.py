"""An engine inside the test's own process, on which time is skipped."""

from perdure.testing.environment import Environment, RunStalled

__all__ = ["Environment", "RunStalled"]
