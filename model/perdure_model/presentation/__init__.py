"""Runs and queues as people see them. `kubectl get`, the CLI and the web page share these words."""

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
