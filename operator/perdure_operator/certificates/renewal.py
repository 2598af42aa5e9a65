"""Brings the installation's Secrets up to date. It may be stopped at any step, and run again."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from cryptography.x509.oid import ExtendedKeyUsageOID

from perdure_operator.certificates.authority import CertificateAuthority, KeyPair, Subject
from perdure_operator.certificates.ca_distribution import CONFIG_MAP
from perdure_operator.kube.api import Json
from perdure_operator.kube.client import KubeClient
from perdure_protocol.credentials import PEER_NAME
from perdure_protocol.errors import FailedPrecondition

OVERLAP = timedelta(days=90)

_AUTHORITIES = "perdure-authorities"
_API, _PEER, _ETCD = "perdure-api-tls", "perdure-peer-tls", "perdure-etcd-tls"
_GENERATION = "perdure.io/ca-generation"


@dataclass
class _Secret:
    body: Json
    data: dict[str, bytes]


class CertificateRenewer:
    """Three authorities, so that no kind of certificate passes for another: api, internal and clients."""

    def __init__(self, client: KubeClient, namespace: str, now: datetime, report: Callable[[str], None]) -> None:
        self._client = client
        self._namespace = namespace
        self._core = f"/api/v1/namespaces/{namespace}"
        self._etcd = f"/apis/apps/v1/namespaces/{namespace}/statefulsets/perdure-etcd"
        self._now = now
        self._report = report

    async def renew(self, names: Sequence[str] = (), rotate: bool = False, overlap: timedelta = OVERLAP) -> None:
        kept = await self._read(_AUTHORITIES)
        api, internal, clients = authorities = [
            CertificateAuthority.from_pem(name, kept.data.get(name, b"")).renewed(self._now, rotate)
            for name in ("api", "internal", "clients")
        ]
        # First, and only if no other run has changed them: nothing is ever signed with a key that was not kept.
        await self._write(kept, {each.name: each.pem for each in authorities})

        published = await self._publish(api.bundle)
        service = f"perdure.{self._namespace}"
        aliases = ("perdure", service, f"{service}.svc", f"{service}.svc.cluster.local", "localhost", "127.0.0.1")
        await self._keep_current(
            _API,
            Subject("perdure", (*aliases, *names), (ExtendedKeyUsageOID.SERVER_AUTH,)),
            api.signer(self._now, published, overlap, (await self._read(_API)).data.get("tls.crt", b"")),
            {"ca.crt": api.bundle, "client-ca.crt": clients.bundle},
        )

        etcd = await self._client.get_or_none(self._etcd)
        mounted = (await self._read(_ETCD)).data
        trusted = mounted.get("ca.crt", b"")
        if etcd and not _has_restarted_for(etcd, internal.generation):
            trusted = trusted.replace(internal.generations[-1].certificate_pem, b"")
        signer = internal.signer(self._now, trusted, overlap, mounted.get("tls.crt", b""))
        members = (*(f"perdure-etcd-{index}" for index in range(3)), "localhost", "127.0.0.1")
        for secret, subject in ((_PEER, Subject(PEER_NAME, (PEER_NAME,))), (_ETCD, Subject("perdure-etcd", members))):
            await self._keep_current(secret, subject, signer, {"ca.crt": internal.bundle})
        if etcd and _generation_in(etcd) != internal.generation:
            # etcd reloads its own certificate, but not its authorities.
            template = {"metadata": {"annotations": {_GENERATION: str(internal.generation)}}}
            await self._client.request("PATCH", self._etcd, {"spec": {"template": template}})
            self._report("Restarting etcd, one member at a time, to trust the new authority.")

    async def issue(self, namespace: str, account: str, life: timedelta) -> tuple[KeyPair, bytes]:
        """A client certificate for a ServiceAccount, and the authorities of the API's certificate."""
        clients = CertificateAuthority.from_pem("clients", (await self._read(_AUTHORITIES)).data.get("clients", b""))
        served = (await self._read(_API)).data
        if not (clients.generations and served):
            raise FailedPrecondition("The installation has no certificates yet: see the log of perdure-certificates.")
        identity = f"spiffe://perdure/ns/{namespace}/sa/{account}"
        subject = Subject("perdure-client", (identity,), (ExtendedKeyUsageOID.CLIENT_AUTH,))
        signer = clients.signer(self._now, served["client-ca.crt"], timedelta(hours=1))
        return signer.issue(subject, self._now, life), served["ca.crt"]

    async def _keep_current(self, name: str, subject: Subject, signer: KeyPair, bundles: dict[str, bytes]) -> None:
        secret = await self._read(name)
        if not signer.still_vouches_for(secret.data.get("tls.crt", b""), subject, self._now):
            leaf = signer.issue(subject, self._now)
            bundles = bundles | {"tls.crt": leaf.certificate_pem, "tls.key": leaf.key_pem}
        await self._write(secret, secret.data | bundles)

    async def _publish(self, bundle: bytes) -> bytes:
        """Returns what was published before."""
        path = f"{self._core}/configmaps/{CONFIG_MAP}"
        before: bytes = (await self._client.request("GET", path)).get("data", {}).get("ca.crt", "").encode()
        if before != bundle:
            await self._client.request("PATCH", path, {"data": {"ca.crt": bundle.decode()}})
            self._report(f"Updated the ConfigMap {CONFIG_MAP}.")
        return before

    async def _read(self, name: str) -> _Secret:
        body = await self._client.request("GET", f"{self._core}/secrets/{name}")
        return _Secret(body, {key: base64.b64decode(value) for key, value in body.get("data", {}).items()})

    async def _write(self, secret: _Secret, data: dict[str, bytes]) -> None:
        if data != secret.data:
            name = secret.body["metadata"]["name"]
            encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
            await self._client.request("PUT", f"{self._core}/secrets/{name}", secret.body | {"data": encoded})
            self._report(f"Updated the Secret {name}.")


def _generation_in(etcd: Json) -> int:
    return int(etcd["spec"]["template"]["metadata"].get("annotations", {}).get(_GENERATION, 1))


def _has_restarted_for(etcd: Json, generation: int) -> bool:
    status = etcd.get("status", {})
    return (
        _generation_in(etcd) == generation
        and status.get("observedGeneration") == etcd["metadata"]["generation"]
        and status.get("currentRevision") == status.get("updateRevision")
    )
