"""Inputs from the web: a download, and a git repository. The step's Secret, if it names one, is in the environment."""

import asyncio
import base64
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from urllib.parse import quote

import aiohttp
from dulwich import porcelain
from dulwich.client import HTTPUnauthorized, get_transport_and_path
from dulwich.errors import GitProtocolError, NotGitRepository
from dulwich.objects import ObjectID
from dulwich.objectspec import parse_commit
from dulwich.refs import HEADREF, Ref
from dulwich.repo import Repo
from yarl import URL

from perdure.addresses import URL_SYNTAX, RefusedAddress, guarded_socket, http_url
from perdure.artifacts.archives import CHUNK_BYTES
from perdure.artifacts.git_connections import guarded_pool
from perdure.artifacts.references import ArtifactError
from perdure.artifacts.volume import Parts, Volume

_SILENCE_SECONDS = 60
_STEP_MARK = (".git", "perdure-step")


def download(url: str) -> Iterator[bytes]:
    with asyncio.Runner() as runner:
        chunks = _download(_checked(url))

        async def next_chunk() -> bytes:
            return await anext(chunks, b"")

        try:
            while chunk := runner.run(next_chunk()):
                yield chunk
        except (aiohttp.ClientError, RefusedAddress, TimeoutError) as error:
            raise ArtifactError(f"{type(error).__name__}: {error}") from None


async def _download(url: URL) -> AsyncIterator[bytes]:
    headers = {"User-Agent": "perdure", "Accept-Encoding": "identity"}
    if token := _credential("token"):
        headers["Authorization"] = f"Bearer {token}"
    elif password := _credential("password"):
        headers["Authorization"] = (
            "Basic " + base64.b64encode(f"{_credential('username')}:{password}".encode()).decode()
        )
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=guarded_socket),
            timeout=aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS),
            auto_decompress=False,
            requote_redirect_url=False,
        ) as session,
        # aiohttp drops the Authorization header when a redirect leaves the origin.
        session.get(url, headers=headers) as response,
    ):
        if response.status != 200:
            raise ArtifactError(f"the server answered {response.status} {response.reason}")
        async for chunk in response.content.iter_chunked(CHUNK_BYTES):
            yield chunk


def check_out(url: str, revision: str, depth: int | None, volume: Volume, path: Parts, step: str) -> None:
    """Fetches one revision, and leaves HEAD detached at it. `step` is the same for each attempt of a step."""
    url, directory = str(_checked(url)), os.path.join(volume.root, *path)
    if set(os.listdir(directory)) - {"lost+found"}:
        if not step or not _is_checkout_of(step, volume, path):
            raise ArtifactError("a repository is checked out into an empty directory, and this one is not")
        # The step's container could have changed the repository. Other files may be another step's, so they stay.
        volume.remove((*path, ".git"))
    password = _credential("password") or _credential("token")
    username = _credential("username") or ("git" if password else "")
    pool = guarded_pool(url, _SILENCE_SECONDS)
    client, remote = get_transport_and_path(
        url, username=username or None, password=password or None, pool_manager=pool
    )
    wanted: list[ObjectID] = []

    def choose(refs: Mapping[Ref, ObjectID], depth: int | None = None) -> list[ObjectID]:
        names = (revision, f"refs/tags/{revision}", f"refs/heads/{revision}")
        found = next(filter(None, (refs.get(Ref(name.encode())) for name in names)), None)
        if not found and not (len(revision) == 40 and set(revision) <= set("0123456789abcdef")):
            raise ArtifactError(f"the repository has no branch or tag {revision:.200}, and that is no full commit id")
        wanted.append(found or ObjectID(revision.encode()))
        return wanted

    with Repo.init(directory) as repository:
        volume.write(path + _STEP_MARK, [step.encode()], executable=False)
        try:
            client.fetch(remote.encode(), repository, choose, depth=depth)
        except HTTPUnauthorized:
            raise ArtifactError("the server wants other credentials, or there is no such repository") from None
        except NotGitRepository:
            raise ArtifactError("there is no repository at that URL") from None
        except (GitProtocolError, RefusedAddress) as error:
            raise ArtifactError(f"git failed: {error}") from None
        commit = parse_commit(repository, wanted[0])
        del repository.refs[HEADREF]
        repository.refs[HEADREF] = commit.id
        porcelain.reset(repository, "hard", commit)
        porcelain.remote_add(repository, "origin", url)


def _is_checkout_of(step: str, volume: Volume, path: Parts) -> bool:
    try:
        with volume.open(path + _STEP_MARK) as mark:
            return mark.read(len(step.encode()) + 1) == step.encode()
    except (OSError, ArtifactError):
        return False


def _credential(key: str) -> str:
    # A Secret made from a file often ends with a line break.
    return os.environ.get(f"PERDURE_{key.upper()}", "").strip()


def _checked(url: str) -> URL:
    try:
        return http_url(quote(url.strip(), safe=URL_SYNTAX))
    except ValueError as error:
        raise ArtifactError(str(error)) from None
