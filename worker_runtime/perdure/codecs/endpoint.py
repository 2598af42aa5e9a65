"""Puts a codec between a client and the server, so that nothing else in the runtime sees an encoded payload."""

import copy

from google.protobuf.message import Message
from temporalio.api.errordetails.v1 import QueryFailedFailure
from temporalio.api.workflowservice.v1 import RespondQueryTaskCompletedRequest

from perdure.codecs.codec import PayloadCodec
from perdure.codecs.fields import may_hold_payloads
from perdure.codecs.transcoding import ENCODED_FAILURE, decode_message, encode_message
from perdure_protocol.endpoint import Call, Endpoint, Request, Response
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.worker_pb2 import CompleteAndContinueRequest


class CodecEndpoint:
    """Changes only copies: the caller may send its request again, and a server in this process may keep its reply."""

    def __init__(self, endpoint: Endpoint, codec: PayloadCodec) -> None:
        self._endpoint = endpoint
        self._codec = codec

    async def call(self, call: Call[Request, Response], request: Request) -> Response:
        if may_hold_payloads(request.DESCRIPTOR):
            request = copy.deepcopy(request)
            await encode_message(self._codec, request)
            _hide_query_errors(request)
        try:
            reply = await self._endpoint.call(call, request)
        except InvalidArgument as error:
            detail = error.detail(QueryFailedFailure)
            if detail is None or not detail.HasField("failure"):
                raise
            await decode_message(self._codec, detail)
            raise InvalidArgument(detail.failure.message, detail) from None
        if may_hold_payloads(reply.DESCRIPTOR):
            reply = copy.deepcopy(reply)
            await decode_message(self._codec, reply)
        return reply


def _hide_query_errors(request: Message) -> None:
    """A failed query repeats its failure's message in a plain field."""
    if isinstance(request, CompleteAndContinueRequest):
        for result in request.workflow_task.query_results.values():
            if result.error_message:
                result.error_message = ENCODED_FAILURE
    elif isinstance(request, RespondQueryTaskCompletedRequest) and request.error_message:
        request.error_message = ENCODED_FAILURE
