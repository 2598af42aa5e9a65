"""The aiohttp application: the routes, and the deadline and error page that they share."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from perdure_protocol.endpoint import Endpoint, deadline
from perdure_protocol.errors import CallError
from perdure_protocol.util.clock import Clock
from perdure_web import actions, list_pages, security, stream_page
from perdure_web.page_request import PageRequest, href
from perdure_web.run_pages import RunPages

# The first list of a million runs waits for the read model to be built.
_TIMEOUT_SECONDS = 120
_MAX_FORM_BYTES = 8 << 20

_HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.INTERNAL: 500,
}


def application(as_caller: Callable[[str], Endpoint], clock: Clock, hosts: Iterable[str] = ()) -> web.Application:
    """`as_caller` returns Frontend for a bearer token. `hosts` are the allowed host names, besides localhost."""

    def handler_for(page: Callable[[PageRequest], Awaitable[web.Response]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            token = security.token_in(request)
            req = PageRequest(request, as_caller(token), token, clock.now())
            outer = deadline.set(asyncio.get_running_loop().time() + _TIMEOUT_SECONDS)
            try:
                return await page(req)
            except CallError as error:
                response = req.render("error.html", _HTTP_STATUSES.get(error.code, 503), message=error.message)
                if response.status == 401:
                    response.headers["WWW-Authenticate"] = security.CHALLENGE
                return response
            finally:
                deadline.reset(outer)

        return handle

    app = web.Application(middlewares=[security.own_origin_only(hosts)], client_max_size=_MAX_FORM_BYTES)
    app.on_response_prepare.append(security.add_headers)
    run = RunPages()
    pages = {
        "/runs": list_pages.runs,
        "/queues": list_pages.queues,
        "/schedules": list_pages.schedules,
        "/run": run.timeline,
        "/events": run.events,
        "/event": run.event,
        "/log": run.log,
        "/items": stream_page.items,
    }
    app.add_routes(web.get(path, handler_for(page)) for path, page in pages.items())
    for path, form in actions.forms(run).items():
        app.add_routes([web.get(path, handler_for(form)), web.post(path, handler_for(form))])
    app.add_routes([web.get("/", _home), web.static("/static", Path(__file__).parent / "static")])
    return app


async def _home(request: web.Request) -> web.Response:
    raise web.HTTPFound(href("runs", ns=request.query.get("ns")))
