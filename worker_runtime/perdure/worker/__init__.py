"""The worker: polls a task queue, runs its tasks, and reports their outcomes."""
