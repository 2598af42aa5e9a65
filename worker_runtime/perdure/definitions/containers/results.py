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
# None of these can be a word of base64.
_END, _DIRECTORY, _FILE = b"end", b"dir", b"-"
# Base64 and the files' names take this much at most, for any result that is not too large.
_MAX_LOG_BYTES = 2 * MAX_RESULT_BYTES

# In base64, which a container runtime passes on unchanged. The last word shows that the log is whole.
RESULT_PROGRAM = (
    'if [ ! -f "$1" ] || [ ! -r "$1" ]; then echo "The script left no file $1 to take its result from."; exit 1; fi; '
    f'head -c {MAX_RESULT_BYTES + 1} "$1" | base64 && echo {_END.decode()}'
)
# The same for each file of a directory, after its name.
DIRECTORY_RESULT_PROGRAM = (
    'cd "$1" || exit 1; '
    f'(echo {_DIRECTORY.decode()}; for file in *; do [ -f "$file" ] || continue; '
    f'echo {_FILE.decode()}; printf %s "$file" | base64; echo {_FILE.decode()}; base64 < "$file" || exit; '
    f"done; echo {_END.decode()}) | head -c {_MAX_LOG_BYTES}"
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
    *words, last = log.split() or [b""]
    is_directory = words[:1] == [_DIRECTORY]
    try:
        parts = [base64.b64decode(each, validate=True) for each in b"".join(words[is_directory:]).split(_FILE)]
    except binascii.Error:
        parts, last = [], b""
    if len(log) >= _MAX_LOG_BYTES or sum(map(len, parts)) > MAX_RESULT_BYTES:
        raise _invalid(f"The result is larger than {MAX_RESULT_BYTES >> 20} MiB. Give it as an artifact, in outputs.")
    if last != _END:
        raise _invalid("The result is lost: the pod's log has been removed from its node, or cut short.")
    if not is_directory:
        return _parse_file(parts[0], result_format, mask, "The result")
    names = [mask.text(name.decode(errors="replace")) for name in parts[1::2]]
    return {
        name: _parse_file(data, result_format, mask, f"The result's file {name}")
        for name, data in zip(names, parts[2::2], strict=True)
    }


def _parse_file(data: bytes, result_format: str, mask: SecretMasker, what: str) -> Any:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise _invalid(f"{what} is not UTF-8 text. Give it as an artifact, in outputs.") from None
    if result_format == "json":
        return mask.json(parse_output(text, what))
    text = mask.text(text).removesuffix("\n")
    if result_format == "lines":
        return text.split("\n") if text else []
    return text


def _invalid(message: str) -> ApplicationError:
    return ApplicationError(message, type="InvalidOutput", non_retryable=True)
