"""Workflows written as steps: their model, their checks, and how a run is started from one."""

from perdure_model.definition.model import DefinitionSpec
from perdure_model.definition.plan import find_problems, referenced_definitions
from perdure_model.definition.start import prepare_start
from perdure_model.definition.summary import TIMED_OUT, StepSummary, pod_waiting_reason, step_summary
from perdure_model.definition.template import Problem

__all__ = [
    "TIMED_OUT",
    "DefinitionSpec",
    "Problem",
    "StepSummary",
    "find_problems",
    "pod_waiting_reason",
    "prepare_start",
    "referenced_definitions",
    "step_summary",
]
