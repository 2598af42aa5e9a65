"""A run's view of the resets and reruns that it descends from. Every value here is the same on replay."""

import dataclasses

from perdure.definitions.progress import Progress
from perdure.replay.instance import current
from perdure_model.definition.revision import Revision
from perdure_protocol.util.units import SECOND


class Lineage:
    def __init__(self, progress: Progress, revision: Revision) -> None:
        self._run = current("A definition")
        self._progress = progress
        self._counts_skipped_time = revision >= Revision.V2

    @property
    def origin_run_id(self) -> str:
        """The run that first did the current workflow task. In a copied part of the history, that is another run."""
        return self._run.seed

    @property
    def reset_run_id(self) -> str:
        """The run that the last reset made, or empty. Use it only in names: a later rerun changes it."""
        started = self._run.started
        # A rerun is the first run of its workflow.
        if self.origin_run_id in (started.original_execution_run_id, started.first_execution_run_id):
            return self._progress.reset_run_id
        return self.origin_run_id

    @property
    def seconds_skipped(self) -> float:
        """The time between the steps that reruns began from and the reruns themselves."""
        if not self._counts_skipped_time:
            return 0
        return self._progress.seconds_skipped + self._run.time_skipped / SECOND

    def now(self) -> float:
        """The clock that timeouts go by. Like the run's timers, it stands still between a source and its rerun."""
        # In whole microseconds, as `context.now()` has it.
        return self._run.now // 1000 / 1_000_000 - self.seconds_skipped

    def has_passed(self, moment: float | None) -> bool:
        # A timer's length is rounded, so it may fire a little before the moment that it was set for.
        return moment is not None and self.now() + 0.001 >= moment

    def progress_for_next_run(self) -> Progress:
        return dataclasses.replace(
            self._progress,
            written_by=self._run.run_id,
            reset_run_id=self.reset_run_id,
            seconds_skipped=self.seconds_skipped,
        )
