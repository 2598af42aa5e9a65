"""Reads the Secrets of an http step, and sends its request."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import aiohttp
from aiohttp.http_exceptions import LineTooLong
from yarl import URL

from perdure.addresses import URL_SYNTAX, RefusedAddress, guarded_socket, http_url
from perdure.definitions import kube
from perdure.definitions.masking import SecretMasker
from perdure.definitions.responses import MAX_HEADER_BYTES, read_output
from perdure.failures import ApplicationError
from perdure_model.definition.hosts import is_host_allowed
from perdure_model.definition.http_template import TemplatePart, is_secret, secrets_in

Secrets = Mapping[tuple[str, str], str]


async def exchange(request: dict[str, Any], secrets: Secrets, idempotency_key: str) -> dict[str, Any]:
    mask = SecretMasker()
    for value in secrets.values():
        mask.add(value.encode())
        mask.add(quote(value.strip(), safe=URL_SYNTAX).encode())
    try:
        url = _url(request["url"], secrets)
        if url.user and secrets:
            # As it goes into the Authorization header.
            mask.add(f"{url.user}:{url.password or ''}".encode("latin-1", errors="replace"))
        if is_secret(request["url"][0]):
            # In a webhook's URL, the path is the credential.
            mask.add(URL(_text(request["url"][0], secrets).strip(), encoded=True).raw_path_qs.strip("/").encode())
        headers = {"user-agent": "perdure", "idempotency-key": idempotency_key}
        if (body := _body(request, secrets)) is not None:
            headers["content-type"] = "text/plain; charset=utf-8" if isinstance(body, str) else "application/json"
            body = (body if isinstance(body, str) else json.dumps(body)).encode()
        headers |= {name.lower(): _header(name, pieces, secrets) for name, pieces in request["headers"].items()}
        _check_host(request.get("allowedHosts"), url, headers.get("host"))
        async with (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=guarded_socket),
                timeout=aiohttp.ClientTimeout(sock_connect=30),
                max_field_size=MAX_HEADER_BYTES,
                max_line_size=MAX_HEADER_BYTES,
            ) as session,
            # A redirect would carry the headers, and the Secrets in them, to a host that the step never named.
            session.request(request["method"], url, headers=headers, data=body, allow_redirects=False) as response,
        ):
            return await read_output(response, mask)
    except RefusedAddress as error:
        failure = _non_retryable(f"The request was not sent: {error}.", "RefusedAddress")
    except ValueError as error:
        failure = _non_retryable(f"The request cannot be sent: {error}", "InvalidRequest")
    except (aiohttp.ClientError, OSError) as error:
        failure = _transport_failure(error, bool(secrets))
    # Raised outside the except blocks, so that the unmasked error is not chained to it.
    raise ApplicationError(mask.text(failure.message), type=failure.type, non_retryable=failure.non_retryable)


def _non_retryable(message: str, kind: str) -> ApplicationError:
    return ApplicationError(message, type=kind, non_retryable=True)


def _check_host(allowed: Sequence[str] | None, url: URL, host_header: str | None) -> None:
    if allowed is None:
        return
    # A proxy that serves many sites routes by the Host header.
    targets = [url] if host_header is None else [url, URL(f"{url.scheme}://{host_header}")]
    for target in targets:
        if not is_host_allowed(allowed, target.scheme, target.raw_host or "", target.port):
            raise RefusedAddress(f"{target.scheme}://{target.raw_host}:{target.port} is not in allowedHosts")


def _transport_failure(error: Exception, has_secrets: bool) -> ApplicationError:
    origin: BaseException = error
    while origin.__cause__:
        origin = origin.__cause__
    if isinstance(origin, LineTooLong):
        return _non_retryable(
            f"A header of the response is longer than {MAX_HEADER_BYTES >> 10} KiB.", "ResponseTooLarge"
        )
    # These may quote, cut short, what the server sent or the URL. A mask cannot recognize half a Secret.
    cause = str(error) if isinstance(error, OSError) or not has_secrets else ""
    return ApplicationError(f"{type(error).__name__}: {cause}".strip(": "), type="ConnectionError")


async def read_secrets(request: dict[str, Any], namespace: str) -> Secrets:
    wanted = secrets_in(request)
    if not wanted:
        return {}
    async with kube.connect(namespace) as api:
        found = {name: await api.secret(name) or {} for name in dict(wanted)}
    secrets = {}
    for name, key in wanted:
        if key not in found[name]:
            raise _non_retryable(f"There is no Secret {name} with the key {key} in {namespace}.", "SecretNotFound")
        try:
            secrets[name, key] = found[name][key].decode()
        except UnicodeDecodeError:
            raise _non_retryable(f"The key {key} of the Secret {name} is not UTF-8 text.", "InvalidRequest") from None
    return secrets


def _text(piece: TemplatePart, secrets: Secrets) -> str:
    if isinstance(piece, str):
        return piece
    return piece["value"] if "value" in piece else secrets[piece["secret"], piece["key"]]


def _url(pieces: Sequence[TemplatePart], secrets: Secrets) -> URL:
    """A value stays inside its own part of the URL. One that comes first is the URL's beginning, and is taken whole."""
    text = quote(_text(pieces[0], secrets).strip(), safe=URL_SYNTAX)
    for piece in pieces[1:]:
        text += quote(_text(piece, secrets), safe=URL_SYNTAX if isinstance(piece, str) else "")
    return http_url(text)


def _header(name: str, pieces: Sequence[TemplatePart], secrets: Secrets) -> str:
    # A Secret made from a file often ends with a line break.
    value = "".join(_text(piece, secrets) for piece in pieces).strip()
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
        raise ValueError(f"the value of the header {name} has a line break or another control character")
    return value


def _body(request: dict[str, Any], secrets: Secrets) -> Any:
    for location in request["secretPlaces"]:
        *above, last = location["at"]
        holder = request
        for key in above:
            holder = holder[key]
        holder[last] = "".join(_text(piece, secrets) for piece in location["pieces"])
    return request["body"]
