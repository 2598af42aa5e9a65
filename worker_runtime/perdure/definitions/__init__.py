"""The interpreter of WorkflowDefinitions: an ordinary workflow and its activities, which every worker serves."""

from perdure.definitions.activities import ACTIVITIES
from perdure.definitions.interpreter import WORKFLOW

__all__ = ["ACTIVITIES", "WORKFLOW"]
