"""Workflows written as steps: their model, their checks, and how a run is started from one."""

from perdure_protocol.definition.model import DefinitionSpec
from perdure_protocol.definition.plan import problems, referenced_definitions
from perdure_protocol.definition.start import prepare_start
from perdure_protocol.definition.summary import TIMED_OUT, StepSummary, pod_trouble, step_summary
from perdure_protocol.definition.template import Problem

__all__ = [
    "TIMED_OUT",
    "DefinitionSpec",
    "Problem",
    "StepSummary",
    "pod_trouble",
    "prepare_start",
    "problems",
    "referenced_definitions",
    "step_summary",
]
