"""Lists and counts runs, from a read model that each Frontend builds for itself."""

from perdure_operator.visibility.queries import THREADS, Queries
from perdure_operator.visibility.service import Visibility

__all__ = ["THREADS", "Queries", "Visibility"]
