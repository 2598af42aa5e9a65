"""Lists and counts schedules and runs. With no database, each Frontend builds an index of runs for itself."""

from perdure_cluster.database.query_pool import THREADS, QueryPool
from perdure_operator.frontend.visibility.service import RunListing, VisibilityService

__all__ = ["THREADS", "QueryPool", "RunListing", "VisibilityService"]
