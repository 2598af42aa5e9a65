"""A run's permits under concurrency limits. The run acquires them one by one, and starts no task until it has all.

A workflow that holds a permit lends it to one descendant at a time. Otherwise it could wait for ever for a child that
needs that same permit. The borrower counts as a holder too, so the limit holds again as soon as either has ended.
"""

import hashlib
import json

from perdure_controller.machine.state import Run
from perdure_protocol import locks
from perdure_protocol.conversions import convert
from perdure_protocol.errors import FailedPrecondition
from perdure_protocol.policy_rules import PolicyRules, matches
from perdure_protocol.proto.records_pb2 import Permit
from perdure_protocol.proto.roles_pb2 import Lender
from perdure_protocol.search_attributes import LABELS

_MAX_PERMITS = 4


def request_permits(run: Run, rules: PolicyRules) -> None:
    if (workflow_type := run.options.workflow_type.name).startswith(locks.HOLDER_TYPE_PREFIX):
        # Under no other limit, or it could take the permit that its parent lends from the child that it locks for.
        _request(run, locks.LIMIT_NAME, workflow_type)
        return
    for name, limit in rules.concurrency.items():
        value = _value_of(run, limit.key) if limit.key else ""
        if value is not None and matches(limit.workflow_type or "*", workflow_type):
            _request(run, name, value)
    if run.queued and len(run.progress.permits) > _MAX_PERMITS:
        raise FailedPrecondition(f"A workflow may be under at most {_MAX_PERMITS} concurrency limits.")


def _request(run: Run, limit: str, value: str) -> None:
    digest = hashlib.blake2b(value.encode(), digest_size=12).hexdigest()
    run.progress.permits.add(limit=limit, key=digest, since=run.now, run_id=run.run_id)
    run.queued = True


def inherit(run: Run, predecessor: Run) -> None:
    """A run that continues an open one keeps its permits."""
    run.progress.permits.extend(predecessor.progress.permits)
    run.queued = predecessor.queued


def next_awaited(run: Run) -> Permit | None:
    return next((permit for permit in run.progress.permits if not permit.held), None)


def lender_of(run: Run, permit: Permit) -> Lender | None:
    return next((each for each in run.progress.lenders if (each.limit, each.key) == (permit.limit, permit.key)), None)


def lenders_for_child(run: Run) -> list[Lender]:
    nearest = {(each.limit, each.key): each for each in run.progress.lenders}
    for permit in run.progress.permits:
        nearest[permit.limit, permit.key] = convert(permit, Lender, workflow_id=run.workflow_id)
    return list(nearest.values())


def acquire(run: Run, permit: Permit, *, borrowed: bool) -> None:
    run.change()
    permit.held, permit.borrowed = True, borrowed
    run.queued = next_awaited(run) is not None
    run.offer_tasks_again()


def _value_of(run: Run, key: str) -> str | None:
    if key in run.search_attributes:
        return json.dumps(json.loads(run.search_attributes[key].data))
    labels = json.loads(run.search_attributes[LABELS].data) if LABELS in run.search_attributes else []
    labels = [labels] if isinstance(labels, str) else labels
    return next((json.dumps(label[len(key) + 1 :]) for label in labels if label.startswith(f"{key}=")), None)
