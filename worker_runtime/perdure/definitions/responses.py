"""Turns the response to an http step into its output, or into its failure."""

import base64
import codecs
import re
from typing import Any

import aiohttp

from perdure.definitions.masking import SecretMasker
from perdure.definitions.outputs import parse_output
from perdure.failures import ApplicationError
from perdure_protocol.limits import MIB

MAX_RESPONSE_BYTES = MIB
MAX_HEADER_BYTES = 64 << 10
_MAX_RETRY_AFTER = 300


async def read_output(response: aiohttp.ClientResponse, mask: SecretMasker) -> dict[str, Any]:
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > MAX_RESPONSE_BYTES:
            break
    if not 200 <= response.status < 300:
        raise _unsuccessful(response, data.decode(_encoding(response, data), errors="replace"), mask)
    if len(data) > MAX_RESPONSE_BYTES:
        message = f"The response is larger than {MAX_RESPONSE_BYTES // MIB} MiB."
        raise ApplicationError(message, type="ResponseTooLarge", non_retryable=True)
    headers = {name.lower(): ", ".join(response.headers.getall(name)) for name in response.headers}
    return {
        "status": response.status,
        "headers": {name: _header_text(value) for name, value in mask.json(headers).items()},
        **_body(response, data, mask),
    }


def _body(response: aiohttp.ClientResponse, data: bytearray, mask: SecretMasker) -> dict[str, Any]:
    encoding = _encoding(response, data)
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        readable = data.decode(encoding, errors="replace")
        if mask.text(readable) != readable:
            message = "The response is not text, and holds a Secret, which cannot be masked there."
            raise ApplicationError(message, type="InvalidOutput", non_retryable=True) from None
        # The request has taken effect, so the step succeeds. With no `body`, an expression that needs text fails.
        return {"bodyBase64": base64.b64encode(data).decode()}
    if text and response.content_type.endswith(("/json", "+json")):
        return {"body": mask.json(parse_output(text, "The response"))}
    return {"body": mask.text(text) or None}


def _encoding(response: aiohttp.ClientResponse, data: bytearray) -> str:
    """As in browsers, a byte-order mark overrides the charset, and an unknown charset counts as none."""
    if not response.charset or data.startswith(codecs.BOM_UTF8):
        return "utf-8"
    try:
        # Unlike codecs.lookup, this also refuses codecs that are not for text.
        "".encode(response.charset)
    except (LookupError, ValueError):
        return "utf-8"
    return response.charset


def _header_text(value: str) -> str:
    """aiohttp gives bytes that are not UTF-8 as lone surrogates. HTTP's older encoding for them is Latin-1."""
    if re.search("[\udc80-\udcff]", value):
        return value.encode(errors="surrogateescape").decode("latin-1")
    return value


def _unsuccessful(response: aiohttp.ClientResponse, text: str, mask: SecretMasker) -> ApplicationError:
    status = response.status
    detail = "redirects are not followed" if 300 <= status < 400 else mask.text(text).strip()[:500]
    asked = response.headers.get("Retry-After", "")
    delay = min(int(asked), _MAX_RETRY_AFTER) if re.fullmatch("[0-9]{1,9}", asked) else 0
    return ApplicationError(
        f"{response.method} to {mask.text(response.url.host or '')} answered {status}: {detail}".removesuffix(": "),
        type=f"Http{status}",
        non_retryable=status not in (408, 429) and status < 500,
        retry_after=delay or None,
    )
