"""Keeps the external metrics APIService registered while Perdure can serve it, unless another server has it.

The APIService is not in the manifests, because `kubectl apply` would take it from another server, and because an
unavailable APIService blocks the deletion of every namespace.
"""

import base64
import logging
from datetime import datetime, timedelta

from perdure_operator.certificates.ca_distribution import CONFIG_MAP
from perdure_operator.kube.api import Json
from perdure_operator.kube.client import KubeClient
from perdure_protocol.util.backoff import Backoff

log = logging.getLogger(__name__)

MAX_UNAVAILABLE = timedelta(seconds=30)
# Each registration of an unreachable API blocks the deletion of namespaces again, so the attempts back off.
_FIRST_RETRY_SECONDS = 15
_MAX_RETRY_SECONDS = 600

_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"
_NAME = "v1beta1.external.metrics.k8s.io"
_PATH = f"{_SERVICES}/{_NAME}"
_OWNER = "perdure-external-metrics"


class MetricsRegistration:
    def __init__(self, client: KubeClient, namespace: str) -> None:
        self._client = client
        self._namespace = namespace
        self._service = {"namespace": namespace, "name": "perdure", "port": 8443}
        self._other_service: Json | None = None
        self._unavailable_since: datetime | None = None
        self._retry_at: datetime | None = None
        self._backoff = Backoff(_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS)

    async def reconcile(self, now: datetime) -> None:
        registered = await self._client.get_or_none(_PATH)
        if registered is None:
            self._unavailable_since = None
            if (self._retry_at is None or now >= self._retry_at) and await self._operator_is_ready():
                await self._register()
        elif self._is_ours(registered):
            await self._check(registered, now)
        else:
            other = registered["spec"].get("service") or {}
            if other != self._other_service:
                self._other_service = other
                log.info("%s belongs to %s/%s, and is left alone.", _NAME, other.get("namespace"), other.get("name"))

    async def unregister(self) -> None:
        registered = await self._client.get_or_none(_PATH)
        if registered and self._is_ours(registered):
            await self._delete(registered)

    async def _check(self, registered: Json, now: datetime) -> None:
        conditions = {each["type"]: each for each in registered.get("status", {}).get("conditions", ())}
        available = conditions.get("Available", {})
        if available.get("status") == "True":
            self._unavailable_since = None
            self._backoff.reset()
        elif self._unavailable_since is None:
            self._unavailable_since = now
        elif now - self._unavailable_since >= MAX_UNAVAILABLE:
            log.warning("The metrics API cannot be reached, so no worker scales: %s", available.get("message"))
            await self._delete(registered)
            self._retry_at = now + timedelta(seconds=self._backoff.step())
            return
        bundle = await self._ca_bundle()
        if bundle != registered["spec"].get("caBundle"):
            spec = registered["spec"] | {"caBundle": bundle}
            await self._client.request("PUT", _PATH, registered | {"spec": spec})

    async def _register(self) -> None:
        # The owner reference deletes the APIService with the kustomize component, even if this process is killed.
        role = await self._client.request("GET", f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{_OWNER}")
        owner = {"apiVersion": role["apiVersion"], "kind": role["kind"], "name": _OWNER, "uid": role["metadata"]["uid"]}
        spec = {
            "group": "external.metrics.k8s.io",
            "version": "v1beta1",
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
            "service": self._service,
            "caBundle": await self._ca_bundle(),
        }
        metadata = {"name": _NAME, "ownerReferences": [owner]}
        await self._client.request("POST", _SERVICES, {"metadata": metadata, "spec": spec})
        log.info("Registered %s.", _NAME)

    async def _delete(self, registered: Json) -> None:
        # Another server may have taken the APIService over since it was read.
        unchanged = {"resourceVersion": registered["metadata"]["resourceVersion"]}
        await self._client.request("DELETE", _PATH, {"preconditions": unchanged})
        log.info("Withdrew %s.", _NAME)

    def _is_ours(self, registered: Json) -> bool:
        return bool(registered["spec"].get("service") == self._service)

    async def _operator_is_ready(self) -> bool:
        path = f"/apis/apps/v1/namespaces/{self._namespace}/deployments/perdure-operator"
        operator = await self._client.request("GET", path)
        return bool(operator.get("status", {}).get("readyReplicas"))

    async def _ca_bundle(self) -> str:
        published = await self._client.request("GET", f"/api/v1/namespaces/{self._namespace}/configmaps/{CONFIG_MAP}")
        return base64.b64encode(published.get("data", {}).get("ca.crt", "").encode()).decode()
