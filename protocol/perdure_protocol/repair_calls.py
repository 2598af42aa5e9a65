"""The calls that mend, remove and govern runs."""

from perdure_protocol.endpoint import define
from perdure_protocol.proto import policy_pb2 as policy
from perdure_protocol.proto import repair_pb2 as repair

PURGE = define(repair.PurgeRequest, repair.PurgeResponse)
RERUN = define(repair.RerunRequest, repair.RerunResponse)
VERIFY = define(repair.VerifyRequest, repair.VerifyResponse)
SET_POLICY = define(policy.SetPolicyRequest, policy.SetPolicyResponse)
LIST_POLICIES = define(policy.ListPoliciesRequest, policy.ListPoliciesResponse)
