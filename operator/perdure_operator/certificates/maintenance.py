"""The main loop of the Deployment perdure-certificates: renews certificates, and registers the metrics API."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from perdure_operator.certificates.api_service import MetricsRegistration
from perdure_operator.certificates.renewal import CertificateRenewer
from perdure_operator.kube.api import ApiError
from perdure_operator.kube.client import KubeClient

log = logging.getLogger(__name__)

_CHECK_SECONDS = 5
_RENEWAL_INTERVAL = timedelta(hours=1)


async def maintain(client: KubeClient, namespace: str, names: Sequence[str], metrics_api: bool) -> None:
    """Runs until cancelled."""
    registration = MetricsRegistration(client, namespace) if metrics_api else None
    renew_at = datetime.now(UTC)
    try:
        while True:
            now = datetime.now(UTC)
            if now >= renew_at:
                try:
                    await CertificateRenewer(client, namespace, now, log.info).renew(names)
                    renew_at = now + _RENEWAL_INTERVAL
                except ApiError as error:
                    log.warning("Cannot renew the certificates, and will try again: %s", error)
            if registration:
                try:
                    await registration.reconcile(now)
                except ApiError as error:
                    log.warning("Cannot check the metrics API, and will try again: %s", error)
            await asyncio.sleep(_CHECK_SECONDS)
    finally:
        # If the whole namespace is being deleted, nothing else would remove the APIService.
        if registration:
            await registration.unregister()
