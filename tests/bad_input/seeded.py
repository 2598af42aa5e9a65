"""Hypothesis, with the same examples on every run. PERDURE_EXAMPLES=100 tries a hundred times as many."""

import os

from hypothesis import HealthCheck, settings


def seeded(examples):
    return settings(
        max_examples=examples * int(os.environ.get("PERDURE_EXAMPLES", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def filled(form, operands):
    """Puts an operand in place of each @."""
    for operand in operands:
        form = form.replace("@", operand, 1)
    return form
