"""The default workflow ids of a definition's children."""

import re

from perdure_model.definition.model import DefinitionSpec
from perdure_model.definition.paths import path_in_id

COMPENSATION_SUFFIX = "-compensation"


def child_id(parent_id: str, step: str, suffix: str, reset_run_id: str = "") -> str:
    """A reset run shares its workflow id with the run that it replaces, so its children also carry its run id."""
    return f"{parent_id}-{path_in_id(step)}{suffix}" + (f"-reset-{reset_run_id[-8:]}" if reset_run_id else "")


def child_id_in_rerun(spec: DefinitionSpec, step: str, old_id: str, parent_id: str) -> str:
    """Maps the id of a step's child to the rerun's new parent. An id that the step sets explicitly is kept."""
    pattern = rf".+-{re.escape(path_in_id(step))}((-[0-9]+)?({COMPENSATION_SUFFIX})?)(-reset-\w+)?"
    if not (parts := re.fullmatch(pattern, old_id, re.DOTALL)):
        return old_id
    step_spec = next((each for each in (*spec.steps, *(spec.finally_ or ())) if each.name == step), None)
    # Only a bare name is likely to end an explicit id by chance. A path is taken for a default id's.
    action = step_spec.compensate if step_spec and parts[3] else step_spec
    if action and action.workflow and action.workflow.workflow_id:
        return old_id
    return child_id(parent_id, step, parts[1])
