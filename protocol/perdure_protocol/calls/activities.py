"""The calls that control a pending activity, and those on standalone activities."""

from typing import Any

from temporalio.api.workflowservice import v1 as api

from perdure_protocol import rbac, standalone
from perdure_protocol.endpoint import Acl, Call, Request, Response, define


def _in_workflow(request: type[Request], response: type[Response]) -> Call[Request, Response]:
    return define(request, response, [rbac.CONTROL], "execution.workflow_id", Acl("run", "update"))


def _on_activity(
    request: type[Request], response: type[Response], permission: rbac.Permission, operations: str
) -> Call[Request, Response]:
    return define(request, response, [permission], acl=Acl("activity", operations))


def workflow_id_of(request: Any) -> str:
    """The id of the run that holds a request's activity. With no workflow id, the activity is standalone."""
    return getattr(request, "workflow_id", "") or standalone.ACTIVITY.workflow_id(request.activity_id)


# Temporal's older calls, which pick a workflow's activities by id or by type.
PAUSE_IN_WORKFLOW = _in_workflow(api.PauseActivityRequest, api.PauseActivityResponse)
UNPAUSE_IN_WORKFLOW = _in_workflow(api.UnpauseActivityRequest, api.UnpauseActivityResponse)
RESET_IN_WORKFLOW = _in_workflow(api.ResetActivityRequest, api.ResetActivityResponse)
UPDATE_IN_WORKFLOW = _in_workflow(api.UpdateActivityOptionsRequest, api.UpdateActivityOptionsResponse)

# On one activity, a workflow's or a standalone one.
PAUSE = _on_activity(api.PauseActivityExecutionRequest, api.PauseActivityExecutionResponse, rbac.CONTROL, "update")
UNPAUSE = _on_activity(
    api.UnpauseActivityExecutionRequest, api.UnpauseActivityExecutionResponse, rbac.CONTROL, "update"
)
RESET = _on_activity(api.ResetActivityExecutionRequest, api.ResetActivityExecutionResponse, rbac.CONTROL, "update")
UPDATE = _on_activity(
    api.UpdateActivityExecutionOptionsRequest, api.UpdateActivityExecutionOptionsResponse, rbac.CONTROL, "update"
)

# On standalone activities.
START = _on_activity(api.StartActivityExecutionRequest, api.StartActivityExecutionResponse, rbac.START, "start")
DESCRIBE = _on_activity(api.DescribeActivityExecutionRequest, api.DescribeActivityExecutionResponse, rbac.READ, "read")
POLL = _on_activity(api.PollActivityExecutionRequest, api.PollActivityExecutionResponse, rbac.READ, "read")
CANCEL = _on_activity(
    api.RequestCancelActivityExecutionRequest, api.RequestCancelActivityExecutionResponse, rbac.CONTROL, "cancel"
)
TERMINATE = _on_activity(
    api.TerminateActivityExecutionRequest, api.TerminateActivityExecutionResponse, rbac.CONTROL, "terminate"
)
DELETE = _on_activity(api.DeleteActivityExecutionRequest, api.DeleteActivityExecutionResponse, rbac.DELETE, "terminate")
LIST = define(api.ListActivityExecutionsRequest, api.ListActivityExecutionsResponse, [rbac.READ])
COUNT = define(api.CountActivityExecutionsRequest, api.CountActivityExecutionsResponse, [rbac.READ])
