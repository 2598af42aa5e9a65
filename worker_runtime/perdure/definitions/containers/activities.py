"""The activities that these steps call. `runner` implements them, with what one worker's Jobs share."""

from typing import Any

from perdure.activities import activity_named
from perdure.options import RetryPolicy
from perdure_model.definition.summary import JOB_CREATE_ACTIVITY
from perdure_protocol.names import JOB_WAIT_ACTIVITY, RESOURCE_WAIT_ACTIVITY

# The id of the run that named the Job. A reset or a rerun copies the activity with its header, into another run.
ORIGIN_HEADER = "perdure-job-author"
# In the memo of a run that has had a service or a volume, so that the reaper need not read every run's history.
OWNS_OBJECTS_MEMO = "perdure-owns-objects"

_RETRY_FOREVER = RetryPolicy(max_interval=30)
_A_YEAR = 365 * 86400

create_job = activity_named(JOB_CREATE_ACTIVITY, returns=str, retry=_RETRY_FOREVER, cancellation="wait")
wait_for_job = activity_named(
    JOB_WAIT_ACTIVITY, returns=Any, retry=_RETRY_FOREVER, timeout=_A_YEAR, heartbeat_timeout=120
)
stop_job = activity_named("perdure.job.stop", returns=str, retry=_RETRY_FOREVER, cancellation="abandon")
release_job = activity_named("perdure.job.release", retry=RetryPolicy(max_attempts=3))
stop_service = activity_named("perdure.service.stop")

create_volume = activity_named("perdure.volume.create", retry=_RETRY_FOREVER, cancellation="wait")
remove_volume = activity_named("perdure.volume.remove")

read_resource = activity_named("perdure.resource.get", retry=_RETRY_FOREVER)
list_resources = activity_named("perdure.resource.list", retry=_RETRY_FOREVER)
find_owner = activity_named("perdure.resource.owner", retry=_RETRY_FOREVER)
change_resource = activity_named("perdure.resource.change", retry=_RETRY_FOREVER, cancellation="wait")
wait_for_resource = activity_named(RESOURCE_WAIT_ACTIVITY, retry=_RETRY_FOREVER, timeout=_A_YEAR)
