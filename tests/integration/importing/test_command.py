"""How `perdure import` reaches its source, and what it refuses before it changes anything."""

import asyncio

import grpc
import pytest
from click.testing import CliRunner

from perdure_cli import session
from perdure_cli.exit_codes import ExitCode
from perdure_cli.main import main
from tests.support.fake_kubernetes import new_authority, write_certificate


@pytest.fixture
def cli(server, monkeypatch):
    # The real one would change this process's logging and garbage collection.
    monkeypatch.setattr(session, "run", asyncio.run)

    def invoke(*arguments):
        words = ["import", "--address", server.address, *map(str, arguments)]
        return asyncio.to_thread(CliRunner().invoke, main, words, catch_exceptions=False)

    return invoke


async def test_the_source_gets_the_client_certificate_and_the_api_key(cli, tmp_path):
    folder = write_certificate(tmp_path / "tls", new_authority())
    ca, certificate, key = (folder / name for name in ("ca.crt", "tls.crt", "tls.key"))
    seen = []

    async def refuse(request, context):
        seen.append(dict(context.invocation_metadata()).get("authorization"))
        await context.abort(grpc.StatusCode.PERMISSION_DENIED, "Not this key.")

    async def greet(request, context):
        return b""

    methods = {"GetSystemInfo": greet, "DescribeNamespace": refuse}
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    source = grpc.aio.server()
    source.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("temporal.api.workflowservice.v1.WorkflowService", handlers)]
    )
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())], ca.read_bytes(), True)
    port = source.add_secure_port("127.0.0.1:0", credentials)
    await source.start()
    try:
        tls = ["--from-tls-ca", ca, "--from-tls-cert", certificate, "--from-tls-key", key]
        result = await cli("--from", f"127.0.0.1:{port}", "--from-api-key", "secret", *tls, "--dry-run")
    finally:
        await source.stop(None)
    assert (result.exit_code, seen) == (ExitCode.DENIED, ["Bearer secret"]), result.output
    assert "Temporal: Not this key." in result.output


async def test_perdure_is_refused_as_a_source(cli, server):
    result = await cli("--from", server.address, "--yes")
    assert result.exit_code == ExitCode.BAD_INPUT and "must name a Temporal server" in result.output


async def test_nothing_is_imported_without_a_confirmation_or_from_a_broken_file(cli, tmp_path):
    result = await cli(tmp_path)
    assert result.exit_code == ExitCode.BAD_INPUT and "Give --yes" in result.output
    (tmp_path / "broken.json").write_text('{"events": []}')
    result = await cli(tmp_path, "--yes")
    assert result.exit_code == ExitCode.BAD_INPUT and "broken.json: It is not a whole history" in result.output
