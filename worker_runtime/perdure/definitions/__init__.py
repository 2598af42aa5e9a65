"""The interpreter of WorkflowDefinitions: an ordinary workflow and its activities, which every worker serves."""

from typing import Any

import perdure
from perdure.definitions.activities import create_job, release_job, send_request, stop_job, wait_for_job
from perdure.definitions.interpreter import WORKFLOW
from perdure.definitions.reaper import JobReaper

__all__ = ["WORKFLOW", "JobReaper", "built_in_activities"]


def built_in_activities(reaper: JobReaper) -> list[perdure.Activity[..., Any]]:
    return [send_request, create_job, wait_for_job.implemented_by(reaper.wait_for_job), stop_job, release_job]
