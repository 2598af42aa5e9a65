"""A worker's counters. They are plain numbers until they are scraped."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prometheus_client.core import Metric

Labels = tuple[str, ...]


class WorkerCounters:
    def __init__(self) -> None:
        self.workflow_tasks = 0
        self.failed_workflow_tasks = 0
        self.replays = 0
        self.attempts = Counter[Labels]()
        self.activity_seconds = defaultdict[Labels, float](float)

    def count_attempt(self, activity: str, failed: bool, seconds: float) -> None:
        self.attempts[activity, "failed" if failed else "completed"] += 1
        self.activity_seconds[activity,] += seconds

    def collect(
        self, namespace: str, task_queue: str, cached_runs: int, running: int, slots: int
    ) -> "Iterator[Metric]":
        from perdure_protocol.util.metrics import metric_family

        def metric(name: str, help: str, values: Mapping[Labels, float] | int, labels: str = "") -> "Metric":
            by_labels = {(): values} if isinstance(values, int) else dict(values)
            scoped = {(namespace, task_queue, *key): value for key, value in by_labels.items()}
            return metric_family(f"worker_{name}", help, f"namespace task_queue {labels}", scoped)

        yield metric("workflow_tasks_total", "Workflow tasks whose commands were sent.", self.workflow_tasks)
        yield metric("workflow_task_failures_total", "Workflow tasks that the code failed.", self.failed_workflow_tasks)
        yield metric("replays_total", "Runs rebuilt from their histories.", self.replays)
        yield metric("cached_runs", "Runs kept in memory between tasks.", cached_runs)
        yield metric("activity_attempts_total", "Attempts that have ended.", self.attempts, "activity outcome")
        yield metric("activity_seconds_total", "Time spent in those attempts.", self.activity_seconds, "activity")
        yield metric("activities_running", "Attempts under way.", running)
        yield metric("activity_slots", "The most attempts that may run at once.", slots)
