import pytest

from perdure_operator.frontend.auth.task_tokens import token_fields
from perdure_operator.frontend.envelopes import enveloped
from perdure_protocol import calls
from perdure_protocol.endpoint import routed_calls
from tests.support.temporal_messages import schedule_activity

FORWARDED = [
    *(call for call in routed_calls(calls) if call.route == "task_token"),
    calls.COMPLETE_AND_CONTINUE,
    calls.POLL_WORKFLOW_TASK,
    calls.POLL_ACTIVITY_TASK,
]


@pytest.mark.parametrize("call", FORWARDED, ids=lambda call: call.name)
def test_an_envelope_has_every_task_token_that_must_be_signed_or_verified(call):
    envelope = enveloped(call)
    assert token_fields(envelope.request.DESCRIPTOR) == token_fields(call.request.DESCRIPTOR)
    assert token_fields(envelope.response.DESCRIPTOR) == token_fields(call.response.DESCRIPTOR)


def test_an_envelope_carries_what_it_does_not_parse():
    request = calls.COMPLETE_AND_CONTINUE.request(
        workflow_task={"namespace": "shop", "commands": [schedule_activity()]},
        activity={"task_token": b"unsigned", "result": {"payloads": [{"data": b"42"}]}},
        warnings=["skipped"],
    )
    envelope = enveloped(calls.COMPLETE_AND_CONTINUE).request.FromString(request.SerializeToString())
    assert envelope.workflow_task.namespace == "shop" and not hasattr(envelope.workflow_task, "commands")
    envelope.activity.task_token = request.activity.task_token = b"signed"
    assert type(request).FromString(envelope.SerializeToString()) == request
