"""The interpreter of WorkflowDefinitions: an ordinary workflow and its activities, which every worker serves.

`interpreter` runs a definition as the outermost of its `groups`. `steps` orders a group's steps, `items` adds repeat,
locks and the cache, and `action_runner` performs each step's action.

To add a step kind:
1. Add its spec and its field to `perdure_model.definition.model`, and compile it in `perdure_model.definition.actions`.
2. Give it a case in `ActionRunner._attempt` and an entry in `_WAITS_FOR`. If it is a single activity, as `http` is,
   add a branch to `ActionRunner.perform` instead.
3. Put its I/O in an activity in `activities`, and list that in `built_ins`.
"""

from perdure.definitions.built_ins import BuiltIns
from perdure.definitions.interpreter import interpret

__all__ = ["BuiltIns", "interpret"]
