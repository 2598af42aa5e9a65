"""Batch operations: one signal, cancellation, termination, deletion or reset for each run that a filter finds."""

from perdure_operator.batches.service import Batches

__all__ = ["Batches"]
