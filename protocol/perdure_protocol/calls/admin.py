"""The calls that mend, remove and govern runs."""

from perdure_protocol.endpoint import define
from perdure_protocol.proto import policy_pb2 as policy
from perdure_protocol.proto import repair_pb2 as repair

PURGE = define(repair.PurgeRequest, repair.PurgeResponse)
RERUN = define(repair.RerunRequest, repair.RerunResponse)
VERIFY = define(repair.VerifyRequest, repair.VerifyResponse)
SET_POLICY = define(policy.SetPolicyRequest, policy.SetPolicyResponse)
LIST_POLICIES = define(policy.ListPoliciesRequest, policy.ListPoliciesResponse)

_MAX_STEPS_IN_HINT = 20


def steps_hint(steps: list[tuple[int, str]]) -> str:
    """Tells someone where a rerun could begin. Each step is its event id and its name."""
    listed = ", ".join(f"{event_id} ({name[:100]})" for event_id, name in steps[:_MAX_STEPS_IN_HINT])
    return f"Its activities, timers and children begin at these events: {listed or 'none'}."
