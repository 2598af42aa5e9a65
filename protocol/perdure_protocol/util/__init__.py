"""General utilities that are not part of the protocol: background tasks, time, logs and metrics."""
