"""Lists and counts schedules, and runs from a read model that each Frontend builds for itself."""

from perdure_operator.frontend.visibility.query_pool import THREADS, QueryPool
from perdure_operator.frontend.visibility.service import VisibilityService

__all__ = ["THREADS", "QueryPool", "VisibilityService"]
