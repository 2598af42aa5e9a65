"""INGRESS ADMIN SERVICE, each a URL: Restate's Python SDK. `app` is the service, for an ASGI server."""

import asyncio
import sys

import aiohttp
import restate

from benchmarks.compare.load import drive

counting = restate.Workflow("counting")


async def increment(count: int) -> int:
    return count + 1


@counting.main()
async def count_to(context: restate.WorkflowContext, steps: int) -> int:
    count = 0
    while count < steps:
        count = await context.run_typed("increment", increment, count=count)
    return count


app = restate.app([counting])


async def main(ingress, admin, service):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

        async def post(url, body):
            async with http.post(url, json=body, raise_for_status=True) as response:
                return await response.json()

        # It answers on its ports a little before it can take a deployment.
        for tries_left in reversed(range(100)):
            try:
                await post(f"{admin}/deployments", {"uri": service, "force": True})
                await post(f"{ingress}/counting/ready-{tries_left}/count_to", 1)
                break
            except aiohttp.ClientError:
                if not tries_left:
                    raise
                await asyncio.sleep(0.3)
        await drive(lambda id, steps: post(f"{ingress}/counting/{id}/count_to", steps))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
