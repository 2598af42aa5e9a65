"""Batch operations: one signal, cancellation, termination, deletion or reset for each run that a filter finds."""

from perdure_operator.frontend.batches.service import BatchService

__all__ = ["BatchService"]
