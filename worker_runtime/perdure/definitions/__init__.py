"""The interpreter of WorkflowDefinitions: an ordinary workflow and its activities, which every worker serves.

`interpreter` runs a definition as the outermost of its `groups`. `steps` orders a group's steps, `items` adds repeat,
locks and the cache, and `action_runner` performs each step's action.

To add a step kind:
1. Add its spec and its field to `perdure_model.definition.model`, and compile it in `perdure_model.definition.actions`.
2. Give it a case in `ActionRunner._attempt` and an entry in `_WAITS_FOR`. If it is a single activity, as `http` is,
   add a branch to `ActionRunner.perform` instead.
3. Put its I/O in an activity in `activities`, and list that in `built_in_activities` below.
"""

from typing import Any

from perdure.activities import Activity
from perdure.definitions.activities import create_job, release_job, send_request, stop_job, wait_for_job
from perdure.definitions.cache import entry_reader
from perdure.definitions.config_maps import read_config_map
from perdure.definitions.interpreter import interpret
from perdure.definitions.reaper import JobReaper

__all__ = ["JobReaper", "built_in_activities", "interpret"]


def built_in_activities(reaper: JobReaper) -> list[Activity[..., Any]]:
    return [
        send_request,
        create_job,
        wait_for_job.implemented_by(reaper.wait_for_job),
        stop_job,
        release_job,
        read_config_map,
        entry_reader(reaper._client),
    ]
