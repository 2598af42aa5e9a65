"""An inventory service that serves HTTP and, in the same process, its own activities on its own queue.

python service.py PORT
"""

import sys
from collections.abc import AsyncIterator

from aiohttp import web

import perdure


class Inventory:
    def __init__(self) -> None:
        self.stock = {"tea": 10}
        self.left_after: dict[str, int] = {}

    async def reserve(self, item: str, count: int) -> int:
        key = perdure.activity_info().idempotency_key
        if key not in self.left_after:
            if self.stock.get(item, 0) < count:
                raise perdure.ApplicationError(f"There is not enough {item}", type="OutOfStock", non_retryable=True)
            self.left_after[key] = self.stock[item] = self.stock[item] - count
        return self.left_after[key]

    async def show(self, request: web.Request) -> web.Response:
        return web.json_response(self.stock)

    async def serve_activities(self, app: web.Application) -> AsyncIterator[None]:
        activities = [perdure.activity(self.reserve)]
        async with (
            await perdure.Client.connect() as client,
            perdure.Worker(client, task_queue="inventory", activities=activities, only="activities"),
        ):
            yield


if __name__ == "__main__":
    inventory = Inventory()
    app = web.Application()
    app.router.add_get("/stock", inventory.show)
    app.cleanup_ctx.append(inventory.serve_activities)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
