"""A worker's two connections use different TLS libraries, which must trust the same servers."""

import asyncio
import hashlib
from datetime import UTC, datetime

import pytest
from cryptography import x509

from perdure_operator.certificates.authority import CA_LIFETIME, CertificateAuthority, _sign
from perdure_protocol import calls
from perdure_protocol.credentials import Credentials, Tls
from perdure_protocol.stream import standby
from tests.support.fake_kubernetes import new_authority, write_certificate
from tests.support.listeners import connect, serve_calls
from tests.support.processes import eventually


class Sessions:
    def __init__(self):
        self.opened = 0

    async def keep_alive(self, request):
        self.opened += 1
        await asyncio.Event().wait()


async def assert_both_connect(stack, server_tls, client_tls):
    sessions = Sessions()
    address = await serve_calls(stack, {calls.KEEP_ALIVE: sessions.keep_alive}, tls=server_tls)
    endpoint = connect(stack, address, credentials=Credentials(client_tls))

    call = endpoint.call(calls.KEEP_ALIVE, calls.KEEP_ALIVE.request())

    await eventually(lambda: sessions.opened == 2 or call.settled)
    assert sessions.opened == 2


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
async def test_without_a_ca_file_both_trust_the_systems_cas(stack, tmp_path, monkeypatch, variable):
    authority = new_authority()
    folder = write_certificate(tmp_path / "api", authority)
    # The name that `openssl rehash` gives a certificate.
    subject = authority.generations[0].certificate.subject.public_bytes()[2:]
    file = tmp_path / f"{hashlib.sha1(subject).digest()[3::-1].hex()}.0"
    file.write_bytes(authority.bundle)
    monkeypatch.setenv(variable, str(file if variable == "SSL_CERT_FILE" else tmp_path))

    await assert_both_connect(stack, Tls(None, folder / "tls.crt", folder / "tls.key"), Tls())


async def test_a_ca_file_may_hold_an_intermediate_ca_without_its_root(stack, tmp_path):
    now, is_ca = datetime.now(UTC), [x509.BasicConstraints(ca=True, path_length=None)]
    root = _sign("root", None, now, now + CA_LIFETIME, is_ca)
    intermediate = _sign("intermediate", root, now, now + CA_LIFETIME, is_ca)
    mutual = Tls.in_folder(write_certificate(tmp_path / "api", CertificateAuthority("test", [intermediate])))

    await assert_both_connect(stack, mutual, mutual)


async def test_a_second_connection_that_keeps_failing_is_reported(stack, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(standby, "_WARN_AFTER_SECONDS", 0)
    ours, foreign = (write_certificate(tmp_path / name, new_authority()) for name in ("ours", "foreign"))
    address = await serve_calls(stack, {}, tls=Tls(None, ours / "tls.crt", ours / "tls.key"))

    holding = asyncio.create_task(standby.Standby(address, Tls(foreign / "ca.crt"), bytes).hold("Attend", b""))

    await eventually(lambda: "second connection" in caplog.text)
    assert "CERTIFICATE_VERIFY_FAILED" in caplog.text
    holding.cancel()
    await asyncio.wait([holding])
