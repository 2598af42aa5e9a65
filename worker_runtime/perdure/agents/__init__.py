"""Durable pydantic-ai agents. Needs the extra `agents`."""

from perdure.agents.approvals import Approval, approvals, approve, deny, pending_approvals
from perdure.agents.durable import Durable, activities_of

__all__ = ["Approval", "Durable", "activities_of", "approvals", "approve", "deny", "pending_approvals"]
