"""Reads a step's output from a pod that has succeeded.

A termination message holds 4 KiB. So a result and the references to artifacts leave the pod through the logs of the
containers that collect them, which the worker may read already.
"""

import base64
import binascii
from typing import Any

from perdure.definitions.containers import pods
from perdure.definitions.kube import NamespacedKubeClient, Object
from perdure.definitions.masking import SecretMasker
from perdure.definitions.outputs import parse_output
from perdure.failures import ApplicationError

MAX_RESULT_BYTES = 1 << 20
_END = b"end"

# In base64, which a container runtime passes on unchanged. The last word shows that the log is whole.
RESULT_PROGRAM = (
    'if [ ! -f "$1" ] || [ ! -r "$1" ]; then echo "The script left no file $1 to take its result from."; exit 1; fi; '
    f'head -c {MAX_RESULT_BYTES + 1} "$1" | base64 && echo {_END.decode()}'
)


async def read_output(api: NamespacedKubeClient, job: Object, pod: Object, mask: SecretMasker) -> Any:
    name = pod["metadata"]["name"]
    if result_format := pods.annotation(job, pods.FORMAT_ANNOTATION):
        log = await api.send("GET", "pods", name, "log", container=pods.RESULT_CONTAINER)
        result = parse_result(log, result_format, mask)
    else:
        result = mask.json(pods.termination_message(pod, pods.main_container(job)))
    keepers = [each["name"] for each in pod["spec"]["containers"] if each["name"].startswith(pods.KEEP_CONTAINER)]
    if not keepers or not pods.annotation(job, pods.MAIN_ANNOTATION):
        return result
    artifacts: Object = {}
    for container in keepers:
        artifacts |= parse_output(
            (await api.send("GET", "pods", name, "log", container=container, tailLines=1)).decode(errors="replace"),
            f"The log of the container {container}, which may have been removed from its node,",
        )
    return {"result": result, "artifacts": artifacts}


def parse_result(log: bytes, result_format: str, mask: SecretMasker) -> Any:
    *encoded, last = log.split() or [b""]
    try:
        data = base64.b64decode(b"".join(encoded), validate=True)
    except binascii.Error:
        last = b""
    if last != _END:
        raise _invalid("The result is lost: the pod's log has been removed from its node, or cut short.")
    if len(data) > MAX_RESULT_BYTES:
        raise _invalid(f"The result is larger than {MAX_RESULT_BYTES >> 20} MiB. Give it as an artifact, in outputs.")
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise _invalid("The result is not UTF-8 text. Give it as an artifact, in outputs.") from None
    if result_format == "json":
        return mask.json(parse_output(text, "The result"))
    text = mask.text(text).removesuffix("\n")
    if result_format == "lines":
        return text.split("\n") if text else []
    return text


def _invalid(message: str) -> ApplicationError:
    return ApplicationError(message, type="InvalidOutput", non_retryable=True)
