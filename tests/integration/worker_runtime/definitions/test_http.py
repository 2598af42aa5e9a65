"""http steps, against a server of the test's own on loopback."""

import asyncio
import base64
import gzip
import json
from ipaddress import ip_network

import pytest
from aiohttp import web

import perdure
from perdure import addresses
from perdure.definitions import http
from perdure_model.definition.expression.meter import CostMeter
from perdure_model.definition.http_template import request_template
from perdure_model.definition.model import HttpAction
from perdure_model.definition.template import CompileContext, TemplateCompiler, render
from tests.support.processes import free_port


class Service:
    def __init__(self):
        self.requests = []
        self.answers = []

    async def handle(self, request):
        seen = {"method": request.method, "path": request.raw_path, "text": await request.text()}
        self.requests.append(seen | {name.lower(): value for name, value in request.headers.items()})
        answer = self.answers.pop(0) if self.answers else web.json_response(self.requests[-1])
        return await answer() if callable(answer) else answer


@pytest.fixture
async def service():
    service = Service()
    runner = web.ServerRunner(web.Server(service.handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    service.port = runner.addresses[0][1]
    service.url = f"http://127.0.0.1:{service.port}"
    yield service
    await runner.cleanup()


def calling(fields):
    return f"{{steps: [{{name: call, http: {{{fields}}}}}], output: '${{steps.call.output}}'}}"


async def test_values_stay_values(engine, service):
    awkward = "a/../b?c=d&e#f %41é"
    definition = calling("""
        method: POST, url: "${input.base}/new orders/${input.id}?q=${input.id}",
        headers: {X-Count: "${input.n}"}, body: {n: "${input.n}", text: "${input.id}"}
    """)
    output = await engine.run(definition, {"base": service.url, "id": awkward, "n": 2})
    encoded = "a%2F..%2Fb%3Fc%3Dd%26e%23f%20%2541%C3%A9"
    assert output["status"] == 200
    assert output["headers"]["content-type"].startswith("application/json")
    assert output["body"]["path"] == f"/new%20orders/{encoded}?q={encoded}"
    assert output["body"]["x-count"] == "2"
    assert json.loads(output["body"]["text"]) == {"n": 2, "text": awkward}


@pytest.mark.parametrize(
    ("fields", "value"),
    [("url: 'URL/a/${input}/b'", ".."), ("url: URL, headers: {X: '${input}'}", "a\r\nY: b"), ("url: '${input}'", "a")],
)
async def test_a_value_that_would_change_the_request_is_refused(engine, service, fields, value):
    failure = await engine.failure(await engine.start(calling(fields.replace("URL", service.url)), value))
    assert failure.type == "InvalidRequest"
    assert service.requests == []


async def test_passing_faults_are_retried_with_one_idempotency_key(engine, service):
    service.answers = [web.Response(status=status) for status in (408, 429, 500, 503)]
    definition = calling(f"method: POST, url: '{service.url}', retry: {{maxAttempts: 5, initialInterval: 1ms}}")
    assert (await engine.run(definition))["status"] == 200
    await engine.run(definition)
    keys = [request["idempotency-key"] for request in service.requests]
    assert (len(keys), len(set(keys[:5])), len(set(keys))) == (6, 1, 2)


@pytest.mark.parametrize(
    ("method", "status", "attempts"), [("GET", 503, 3), ("POST", 503, 1), ("PATCH", 429, 1), ("GET", 404, 1)]
)
async def test_default_attempts(engine, service, method, status, attempts):
    service.answers = [web.Response(status=status, text="Not now") for _ in range(5)]
    failure = await engine.failure(await engine.start(calling(f"method: {method}, url: '{service.url}'")))
    assert failure.type == f"Http{status}"
    assert failure.message.endswith(f"{method} to 127.0.0.1 answered {status}: Not now")
    assert len(service.requests) == attempts


async def test_a_connection_error_is_retried(engine):
    handle = await engine.start(calling(f"url: 'http://127.0.0.1:{free_port()}', retry: {{initialInterval: 1ms}}"))
    assert (await engine.failure(handle)).type == "ConnectionError"
    assert max(e.activity_task_started_event_attributes.attempt for e in (await handle.history()).events) == 3


async def exchange(fields, secrets=None, input=None):
    template = request_template(
        HttpAction.model_validate(fields), "http", TemplateCompiler(CompileContext(), lambda read: None)
    )
    request = render(template, {"input": input or {"secret": "s", "key": "k"}}, CostMeter())
    return await http.exchange(request, secrets or {}, "key")


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ({"body": gzip.compress(bytes(20 << 20)), "headers": {"Content-Encoding": "gzip"}}, "ResponseTooLarge"),
        ({"status": 302, "headers": {"Location": "/elsewhere"}}, "Http302"),
        ({"text": "{", "content_type": "application/json"}, "InvalidOutput"),
        ({"text": "[1e999]", "content_type": "application/json"}, "InvalidOutput"),
        ({"headers": {"X-Long": "x" * 70_000}}, "ResponseTooLarge"),
    ],
    ids=["large", "redirect", "malformed", "huge number", "long header"],
)
async def test_answers_that_fail_for_good(service, answer, kind):
    service.answers = [web.Response(**answer)]
    with pytest.raises(perdure.ApplicationError) as raised:
        await exchange({"url": service.url})
    assert (raised.value.type, raised.value.non_retryable, len(service.requests)) == (kind, True, 1)


async def test_text_and_empty_answers_and_retry_after(service):
    service.answers = [
        web.Response(text="é", charset="latin-1"),
        web.Response(status=204),
        web.Response(status=429, headers={"Retry-After": "7"}),
    ]
    assert [(await exchange({"url": service.url}))["body"] for _ in range(2)] == ["é", None]
    with pytest.raises(perdure.ApplicationError) as raised:
        await exchange({"url": service.url})
    assert raised.value.retry_after == 7


@pytest.mark.parametrize(
    ("content_type", "data", "body"),
    [
        ("application/json", b'\xef\xbb\xbf{"stock": 4}', {"stock": 4}),
        ("application/json; charset=utf-16", '["é"]'.encode("utf-16"), ["é"]),
        ("application/json; charset=utf8mb4", '["é"]'.encode(), ["é"]),
        ("text/csv; charset=iso-8859-1", "é".encode("utf-8-sig"), "é"),
        ("text/plain; charset=utf-16le", "\ufeffé".encode("utf-16le"), "é"),
        ("text/plain; charset=binary", b"ok", "ok"),
        ("text/plain; charset=hex", b"6f6b", "6f6b"),
        ("text/plain; charset=shift_jis", "東京".encode("shift_jis"), "東京"),
    ],
)
async def test_text_is_read_by_its_byte_order_mark_or_charset(service, content_type, data, body):
    service.answers = [web.Response(body=data, headers={"Content-Type": content_type})]
    assert (await exchange({"url": service.url}))["body"] == body


@pytest.mark.parametrize(
    ("content_type", "data"),
    [
        ("text/csv", "Málaga".encode("latin-1")),
        ("text/plain; charset=x-unknown", "東京".encode("shift_jis")),
        ("application/json", b'"\xff"'),
        ("image/png", bytes(range(256))),
    ],
    ids=["no charset", "unknown charset", "json", "image"],
)
async def test_bytes_that_are_not_text_arrive_whole_and_never_as_the_body(service, content_type, data):
    service.answers = [web.Response(body=data, headers={"Content-Type": content_type})]
    output = await exchange({"url": service.url})
    assert base64.b64decode(output["bodyBase64"]) == data
    assert "body" not in output


async def test_long_headers_and_those_in_latin_1_arrive_whole():
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 OK\r\nX-Town: M\xe1laga\r\nX-Long: " + b"x" * 30_000 + b"\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        output = await exchange({"url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"})
    assert output["headers"] == {"x-town": "Málaga", "x-long": "x" * 30_000}


SECRET = 'top "secret"/+é'


async def test_a_secret_is_sent_and_is_masked_where_it_comes_back(service):
    fields = {
        "method": "PUT",
        "url": f"http://me:${{secrets.s.k}}@127.0.0.1:{service.port}/?token=${{secrets.s.k}}",
        "headers": {"X-Token": "Bearer ${secrets.s.k}"},
        "body": {"nested": ["<${secrets.s.k}>"], "data": "${input}"},
    }
    output = await exchange(fields, {("s", "k"): SECRET})
    [request] = service.requests
    assert request["x-token"] == f"Bearer {SECRET}"
    assert json.loads(request["text"]) == {"nested": [f"<{SECRET}>"], "data": {"secret": "s", "key": "k"}}
    echoed = output["body"]
    assert (echoed["path"], echoed["x-token"], echoed["authorization"]) == ("/?token=***", "Bearer ***", "Basic ***")
    assert "top" not in json.dumps(output)


async def test_a_secret_is_masked_in_errors(service):
    service.answers = [web.Response(status=401, text="x" * 495 + SECRET)]
    for url in (service.url + "/${secrets.s.k}", "${secrets.s.k}"):
        with pytest.raises(perdure.ApplicationError) as raised:
            await exchange({"url": url}, {("s", "k"): SECRET})
        assert "***" in raised.value.message
        assert "top" not in raised.value.message
        assert raised.value.__context__ is None


async def test_the_path_of_a_secret_url_is_masked(service):
    output = await exchange({"url": "${secrets.s.k}/more"}, {("s", "k"): f"{service.url}/hooks/T0K3N\n"})
    assert (service.requests[0]["path"], output["body"]["path"]) == ("/hooks/T0K3N/more", "/***/more")


async def test_bytes_that_hold_a_secret_are_refused(service):
    service.answers = [web.Response(body=b"\xff" + SECRET.encode())]
    with pytest.raises(perdure.ApplicationError, match="holds a Secret"):
        await exchange({"url": service.url, "headers": {"X-Token": "${secrets.s.k}"}}, {("s", "k"): SECRET})


@pytest.mark.parametrize(
    ("url", "host_header"),
    [
        ("http://localhost:PORT", None),
        ("http://127.0.0.1:PORT@localhost:PORT", None),
        ("http://localhost:PORT/@127.0.0.1:PORT", None),
        ("http://localhost:PORT#@127.0.0.1:PORT", None),
        ("https://127.0.0.1:PORT", None),
        ("http://127.0.0.1:PORT", "localhost:PORT"),
    ],
)
async def test_a_secret_goes_only_to_an_allowed_host(service, url, host_header):
    fields = {"url": "${input}/me", "headers": {"X-Token": "${secrets.s.k}"}, "allowedHosts": [service.url]}
    await exchange(fields, {("s", "k"): "token"}, service.url)
    if host_header:
        fields["headers"]["Host"] = host_header.replace("PORT", str(service.port))
    with pytest.raises(perdure.ApplicationError, match="is not in allowedHosts") as raised:
        await exchange(fields, {("s", "k"): "token"}, url.replace("PORT", str(service.port)))
    assert raised.value.non_retryable
    assert [request["x-token"] for request in service.requests] == ["token"]


async def test_a_slow_answer_times_out(engine, service):
    service.answers = [asyncio.Event().wait]
    handle = await engine.start(calling(f"method: POST, url: '{service.url}', timeout: 200ms"))
    assert (await engine.failure(handle)).type == "Timeout"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_every_connection_goes_through_the_check_of_addresses(service, monkeypatch, host):
    # Loopback stands in for a refused network, so that a fault here can reach nothing but the test's own server.
    monkeypatch.setattr(addresses, "REFUSED", (ip_network("127.0.0.0/8"), ip_network("::1")))
    with pytest.raises(perdure.ApplicationError) as raised:
        await exchange({"url": f"http://{host}:{service.port}"})
    assert (raised.value.type, raised.value.non_retryable, service.requests) == ("RefusedAddress", True, [])
