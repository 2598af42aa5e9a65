"""Describes runs and task queues for users. Resource statuses, the CLI and the web page share this code."""

STATUSES = (
    "Running",
    "Stalled",
    "Suspended",
    "Completed",
    "Failed",
    "TimedOut",
    "Canceled",
    "Terminated",
    "ContinuedAsNew",
)
