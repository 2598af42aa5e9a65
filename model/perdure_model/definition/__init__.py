"""Workflows written as steps: their schema, their checks and compiler, and how a run is started from one.

To add a step kind:
- Schema: a model, and a field of `ActionSpec`, in `model.py`. Then `make generate` updates the CRDs and the reference.
  The models of kinds that act on Kubernetes are in `container_model.py`.
- Checks: an entry in `_KINDS` and a case in `_arguments`, in `actions.py`. They also compile its templates.
- Execution: a case, and what the step waits for, in the worker's `perdure.definitions.action_runner`.
- Presentation: the worker writes the step's `StepStatus` (`summary.py`), and `presentation/status.py` shows it.

A change to an existing kind may need a new revision: see `revision.py`.
"""

from perdure_model.definition.model import DefinitionSpec
from perdure_model.definition.plan import find_problems
from perdure_model.definition.references import referenced_definitions
from perdure_model.definition.start import prepare_start
from perdure_model.definition.summary import TIMED_OUT, StepSummary, pod_waiting_reason, step_summary

__all__ = [
    "TIMED_OUT",
    "DefinitionSpec",
    "StepSummary",
    "find_problems",
    "pod_waiting_reason",
    "prepare_start",
    "referenced_definitions",
    "step_summary",
]
