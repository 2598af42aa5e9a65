"""Checking that a run's stored history is complete and that its signatures are valid."""

from perdure_controller.api.context import HandlerContext
from perdure_controller.storage.signatures import CorruptHistory
from perdure_protocol.errors import Unavailable
from perdure_protocol.proto.repair_pb2 import VerifyRequest, VerifyResponse


async def verify(context: HandlerContext, request: VerifyRequest) -> VerifyResponse:
    runs, store = context.runs, context.store
    cached = await runs.find(request.namespace, request.workflow_id, request.run_id, allow_corrupt=True)
    await runs.checkpoint(cached.workflow)
    keys, end = cached.keys, cached.stored_end_id
    chain, next_id = store.chain(keys), 1
    try:
        if cached.corruption:
            raise cached.corruption
        for record, body in await store.history_records(keys):
            chain.follow(record, body)
            if record.first_event_id != next_id:
                break
            next_id = record.next_event_id
        if next_id < end:
            raise CorruptHistory(f"event {next_id} is missing.")
    except CorruptHistory as corruption:
        # A run that was purged or archived meanwhile, perhaps by the shard's next owner, is not corrupt.
        await runs.wait_durable(cached.workflow)
        again = await runs.find(*cached.name, allow_corrupt=True)
        if again.archived != cached.archived:
            raise Unavailable("The run moved to the archive while it was checked.") from None
        again.mark_corrupt(corruption)
        return VerifyResponse(run_id=cached.run.run_id, fault=corruption.reason)
    return VerifyResponse(run_id=cached.run.run_id, signed_records=chain.signed, unsigned_records=chain.unsigned)
