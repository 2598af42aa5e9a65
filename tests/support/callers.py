from perdure_protocol.endpoint import Caller, caller


class As:
    """Frontend as it is reached once a caller's token has been checked."""

    def __init__(self, harness, namespace, account):
        self._harness = harness
        self._caller = Caller(name=f"system:serviceaccount:{namespace}:{account}")

    async def call(self, call, request):
        before = caller.set(self._caller)
        try:
            return await self._harness.call(call, request)
        finally:
            caller.reset(before)
