"""Batch operations: one signal, cancellation, termination, deletion, purge or reset for each run that matches."""

from perdure_operator.frontend.batches.service import BatchService

__all__ = ["BatchService"]
