"""Temporal's SDK, with a client certificate and no token."""

import asyncio
import os

from temporalio.client import Client, TLSConfig


async def main():
    ca, certificate, key = (os.environ[name].encode() for name in ("ca.crt", "tls.crt", "tls.key"))
    tls = TLSConfig(ca, client_cert=certificate, client_private_key=key)
    client = await Client.connect("perdure.perdure-system.svc:7234", namespace=os.environ["PERDURE_NAMESPACE"], tls=tls)
    print(await client.execute_workflow("times_eight", 2, id="certified", task_queue="default"))


asyncio.run(main())
