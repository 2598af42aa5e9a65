"""The program that moves a pod's files, against real storage and real web and git servers."""

import base64
import hashlib
import io
import json
import os
import socket
import stat
import tarfile
import threading
import uuid
import zipfile
from contextlib import contextmanager
from ipaddress import ip_network
from unittest import mock
from wsgiref.simple_server import make_server

import pytest
from dulwich import porcelain
from dulwich.server import DictBackend
from dulwich.web import make_wsgi_chain

from perdure.artifacts.__main__ import main
from tests.support.s3 import s3_variables


@pytest.fixture
def pod(tmp_path, capsys):
    class Pod:
        volume = tmp_path / "volume"

        def move(self, verb, storage, within, **fields):
            transfer = {"volume": str(self.volume), "within": within, "path": f"/{within}", **fields}
            main(verb, storage, json.dumps(transfer))

        def fetch(self, within, storage="", **fields):
            self.move("fetch", storage, within, **fields)
            return self.volume / within

        def keep(self, within, storage="", **fields):
            self.move("keep", storage, within, name="a", key=f"runs/{uuid.uuid4()}/artifacts/job/a", **fields)
            return json.loads(capsys.readouterr().out)["a"]

    umask = os.umask(0o22)
    Pod.volume.mkdir()
    with mock.patch.dict(os.environ):
        yield Pod()
    os.umask(umask)


@contextmanager
def serving(application, host="127.0.0.1"):
    with make_server(host, 0, application) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://{host}:{server.server_port}"
        server.shutdown()


def answering(content, status="200 OK"):
    def application(request, respond):
        respond(status, [])
        return [content]

    return serving(application)


def needing(authorization, application):
    def guarded(request, respond):
        if request.get("HTTP_AUTHORIZATION") == authorization:
            return application(request, respond)
        respond("401 Unauthorized", [])
        return []

    return serving(guarded)


def tar_of(*members, mode="w"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, fields in members:
            member = tarfile.TarInfo(name).replace(linkname=fields.get("to", ""))
            member.type, data = fields.get("type", tarfile.REGTYPE), fields.get("data", b"")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def test_a_file_of_several_parts_comes_back_whole(pod, storage):
    data = os.urandom(1 << 20) * 17 + b"end"
    (pod.volume / "big").write_bytes(data)
    reference = pod.keep("big", storage)
    assert (reference["sha256"], reference["size"]) == (hashlib.sha256(data).hexdigest(), len(data))
    assert pod.fetch("in/copy", storage, **{"from": reference}).read_bytes() == data


def test_a_directory_keeps_its_links_modes_times_and_empty_things(pod, storage):
    source = pod.volume / "tree"
    (source / "bin").mkdir(parents=True)
    (source / "nothing").mkdir()
    (source / "empty ü\n").touch()
    (source / "bin/run").write_text("#!/bin/sh")
    (source / "bin/run").chmod(0o700)
    os.utime(source / "bin/run", (1000, 1000))
    (source / "python").symlink_to("/usr/bin/python")
    os.mkfifo(source / "pipe")
    reference = {"from": pod.keep("tree", storage)}

    copy = pod.fetch("copy", storage, **reference)
    assert sorted(os.listdir(copy)) == ["bin", "empty ü\n", "nothing", "python"]
    assert os.readlink(copy / "python") == "/usr/bin/python"
    status = (copy / "bin/run").stat()
    assert (status.st_mode & 0o777, status.st_mtime) == (0o777, 1000)
    assert os.listdir(pod.fetch("part", storage, subPath="bin", **reference)) == ["run"]
    assert pod.fetch("one", storage, subPath="bin/run", **reference).read_text() == "#!/bin/sh"
    with pytest.raises(SystemExit, match="Cannot fetch /none: it has no lib"):
        pod.fetch("none", storage, subPath="lib", **reference)
    assert pod.fetch("void", storage, **{"from": pod.keep("tree/empty ü\n", storage)}).read_bytes() == b""


@pytest.mark.parametrize("within", ["tree", "tree/file"])
def test_an_artifact_that_has_changed_or_gone_is_refused(pod, tmp_path, within):
    storage = tmp_path / "storage"
    (pod.volume / "tree").mkdir()
    (pod.volume / "tree/file").write_text("genuine")
    reference = pod.keep(within, str(storage))
    stored = storage / reference["key"]
    stored.write_bytes(stored.read_bytes().replace(b"genuine", b"altered"))
    with pytest.raises(SystemExit, match=f"should be {reference['sha256']}"):
        pod.fetch("copy", str(storage), **{"from": reference})
    assert not (pod.volume / "copy").is_file()
    stored.unlink()
    with pytest.raises(SystemExit, match="no longer in the storage"):
        pod.fetch("again", str(storage), **{"from": reference})


def test_an_output_must_exist_and_is_never_read_through_a_link(pod, tmp_path):
    storage = str(tmp_path / "storage")
    assert pod.keep("no/such", storage, optional=True) is None
    with pytest.raises(SystemExit, match="Cannot keep /report: the container left nothing there"):
        pod.keep("report", storage)
    (tmp_path / "private").write_text("credentials")
    (pod.volume / "file").symlink_to(tmp_path / "private")
    (pod.volume / "folder").symlink_to(tmp_path)
    for within in ("file", "folder", "folder/private"):
        with pytest.raises(SystemExit, match="not followed"):
            pod.keep(within, storage)


@pytest.mark.parametrize(
    ("members", "problem"),
    [
        ([("../../outside/new", {})], "leads outside"),
        ([("OUTSIDE/new", {})], "leads outside"),
        ([("a", {"type": tarfile.SYMTYPE, "to": "OUTSIDE"}), ("a/new", {})], "not followed"),
        ([("a", {"type": tarfile.LNKTYPE, "to": "../../outside/old"})], "leads outside"),
        ([("a", {"type": tarfile.SYMTYPE, "to": "OUTSIDE"}), ("b", {"type": tarfile.LNKTYPE, "to": "a/old"})], "not f"),
        ([("a", {"type": tarfile.CHRTYPE})], "a device"),
        ([(".", {"type": tarfile.SYMTYPE, "to": "OUTSIDE"})], "neither a file nor a directory"),
        ([("a", {"type": tarfile.SYMTYPE, "to": "OUTSIDE/old"}), ("a", {"data": b"new"}), ("/", {})], "leads outside"),
    ],
)
def test_an_archive_cannot_reach_outside_its_directory(pod, tmp_path, members, problem):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "old").write_text("old")
    members = [
        (name.replace("OUTSIDE", str(outside)), fields | {"to": fields.get("to", "").replace("OUTSIDE", str(outside))})
        for name, fields in members
    ]
    with answering(tar_of(*members)) as url, pytest.raises(SystemExit, match=problem):
        pod.fetch("in", url=url, unpack=True)
    assert [(each.name, each.read_text(), each.stat().st_nlink) for each in outside.iterdir()] == [("old", "old", 1)]


def test_a_download_is_checked_and_unpacked(pod):
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("a/b", "text")
    linked = ("a/b", {"type": tarfile.LNKTYPE, "to": "c"})
    for name, content in {
        "zip": zipped.getvalue(),
        "tgz": tar_of(("c", {"data": b"text"}), linked, mode="w:gz"),
    }.items():
        with answering(content) as url:
            digest = hashlib.sha256(content).hexdigest()
            assert (pod.fetch(name, url=url, unpack=True, sha256=digest) / "a/b").read_text() == "text"
            assert os.access(pod.fetch(f"{name}-whole", url=url, executable=True), os.X_OK)
            with pytest.raises(SystemExit, match=f"digest is {digest}"):
                pod.fetch("wrong", url=url, unpack=True, sha256="0" * 64)
            assert not (pod.volume / "wrong").exists()
    with answering(b"", "404 Not Found") as url, pytest.raises(SystemExit, match="answered 404"):
        pod.fetch("missing", url=url)
    with answering(b"no archive") as url, pytest.raises(SystemExit, match="Cannot fetch /junk"):
        pod.fetch("junk", url=url, unpack=True)
    with pytest.raises(SystemExit, match="not an http or https URL"):
        pod.fetch("local", url=pod.volume.as_uri())


def test_a_downloads_token_does_not_follow_a_redirect_to_another_host(pod, monkeypatch):
    def echo(request, respond):
        respond("200 OK", [])
        return [request.get("HTTP_AUTHORIZATION", "anonymous").encode()]

    monkeypatch.setenv("PERDURE_TOKEN", "t0ken\n")
    with serving(echo) as elsewhere:

        def redirect(request, respond):
            respond("302 Found", [("Location", elsewhere)])
            return []

        with needing("Bearer t0ken", redirect) as url:
            assert pod.fetch("file", url=url).read_text() == "anonymous"


def test_files_and_directories_go_to_a_bucket_and_come_from_it(pod, bucket):
    (pod.volume / "site/css").mkdir(parents=True)
    (pod.volume / "site/index.html").write_text("page")
    (pod.volume / "site/css/a b.css").write_text("style")
    assert pod.keep("site", bucket=f"{bucket}/site") == {"url": f"{bucket}/site/"}
    assert pod.keep("site/index.html", bucket=f"{bucket}/site2") == {"url": f"{bucket}/site2"}
    copy = pod.fetch("copy", bucket=f"{bucket}/site/")
    assert (sorted(os.listdir(copy)), (copy / "css/a b.css").read_text()) == (["css", "index.html"], "style")
    assert pod.fetch("page", bucket=f"{bucket}/site2").read_text() == "page"
    for url, problem in {f"{bucket}/no": "has no object", f"{bucket}/no/": "no object under", "/etc": "s3://"}.items():
        with pytest.raises(SystemExit, match=problem):
            pod.fetch("other", bucket=url)


def test_a_key_in_the_storage_is_optional_until_it_is_written_and_cannot_lead_outside(pod, storage):
    for url in ("storage://cache/", "storage://cache/marker"):
        assert not pod.fetch("cache", storage, bucket=url, optional=True).exists()
    (pod.volume / "cache").mkdir()
    (pod.volume / "cache/marker").write_text("done")
    assert pod.keep("cache", storage, bucket="storage://cache") == {"url": "storage://cache/"}
    assert (pod.fetch("again", storage, bucket="storage://cache/", optional=True) / "marker").read_text() == "done"
    with pytest.raises(SystemExit, match="its SHA-256 digest"):
        pod.fetch("wrong", storage, bucket="storage://cache/marker", optional=True, sha256="0" * 64)
    with pytest.raises(SystemExit, match="leads outside"):
        pod.fetch("runs", storage, bucket="storage://../runs/", optional=True)


def test_a_repository_is_checked_out_at_a_branch_a_tag_or_a_commit(pod, tmp_path, monkeypatch):
    def commit(text):
        (tmp_path / "origin/version").write_text(text)
        porcelain.add(origin, [tmp_path / "origin/version"])
        return porcelain.commit(origin, text, author=someone, committer=someone).decode()

    someone, origin = b"A <a@example.com>", porcelain.init(tmp_path / "origin")
    commit("1")
    porcelain.tag_create(origin, "v1", author=someone, message="v1", annotated=True)
    second = commit("2")
    porcelain.branch_create(origin, "stable")
    commit("3")
    basic = f"Basic {base64.b64encode(b'ada:s3cret').decode()}"
    with origin, needing(basic, make_wsgi_chain(DictBackend({"/": origin}))) as url:
        with pytest.raises(SystemExit, match="other credentials"):
            pod.fetch("refused", git=url)
        monkeypatch.setenv("PERDURE_USERNAME", "ada")
        monkeypatch.setenv("PERDURE_PASSWORD", "s3cret")
        for revision, version in {"HEAD": "3", "v1": "1", "stable": "2", second: "2"}.items():
            assert (pod.fetch(revision, git=url, revision=revision, depth=1) / "version").read_text() == version
        assert (pod.volume / "stable/.git/HEAD").read_text().strip() == second
        assert "s3cret" not in (pod.volume / "stable/.git/config").read_text()
        with pytest.raises(SystemExit, match="no branch or tag nightly"):
            pod.fetch("nightly", git=url, revision="nightly")
        with pytest.raises(SystemExit, match="empty directory"):
            pod.fetch("stable", git=url)


def test_a_tar_archive_may_begin_with_the_letters_of_a_zip_archive(pod):
    with answering(tar_of(("PKG-INFO", {"data": b"text"}))) as url:
        assert (pod.fetch("in", url=url, unpack=True) / "PKG-INFO").read_text() == "text"


def test_a_zip_archive_keeps_its_links_and_is_not_written_through_them(pod, tmp_path):
    def zip_of(target, other):
        content, link = io.BytesIO(), zipfile.ZipInfo("link")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr(link, target)
            archive.writestr(other, "text")
        return content.getvalue()

    with answering(zip_of("file", "file")) as url:
        assert (pod.fetch("in", url=url, unpack=True) / "link").read_text() == "text"
    with answering(zip_of(str(tmp_path), "link/new")) as url, pytest.raises(SystemExit, match="not followed"):
        pod.fetch("other", url=url, unpack=True)


def test_an_empty_digest_does_not_turn_the_check_off(pod):
    with answering(b"text") as url, pytest.raises(SystemExit, match="its SHA-256 digest is"):
        pod.fetch("in", url=url, sha256="")


@pytest.mark.parametrize("source", ["url", "git"])
def test_a_value_cannot_lead_out_of_its_part_of_a_url(pod, source):
    with answering(b"text") as url, pytest.raises(SystemExit, match=r"has a \. or \.\. segment"):
        pod.fetch("in", **{source: f"{url}/team/../other"})


def test_a_signed_url_is_sent_as_it_is_written(pod):
    def application(request, respond):
        query = request["QUERY_STRING"]
        moved = request["PATH_INFO"] == "/moved"
        respond("302 Found" if moved else "200 OK", [("Location", f"/file?{query}")])
        return [query.encode()]

    with serving(application) as url:
        assert pod.fetch("in", url=f"{url}/moved?signature=a%2Fb%3A").read_text() == "signature=a%2Fb%3A"


@pytest.mark.parametrize("source", ["url", "git"])
def test_a_silent_server_fails_the_transfer(pod, monkeypatch, source):
    monkeypatch.setattr("perdure.artifacts.web._SILENCE_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(SystemExit, match=r"(?i)timeout"):
        pod.fetch("in", **{source: f"http://127.0.0.1:{silent.getsockname()[1]}"})


@pytest.mark.parametrize("source", ["url", "git"])
def test_a_refused_address_is_not_reached_directly_or_by_a_redirect(pod, monkeypatch, source):
    def forbidden(request, respond):
        reached.append(request["PATH_INFO"])
        respond("404 Not Found", [])
        return []

    def redirect(request, respond):
        respond("302 Found", [("Location", target)])
        return []

    # A server on loopback stands in for the metadata service.
    monkeypatch.setattr("perdure.addresses.REFUSED", [ip_network("127.0.0.2")])
    monkeypatch.setenv("no_proxy", "*")
    reached = []
    with serving(forbidden, "127.0.0.2") as target, serving(redirect) as redirecting:
        for index, url in enumerate([target, redirecting, target.replace("http:", "https:")]):
            with pytest.raises(SystemExit, match=r"127\.0\.0\.2 is a link-local or metadata address"):
                pod.fetch(f"in-{index}", **{source: url})
    assert reached == []


def test_a_prefix_may_have_the_folder_markers_that_a_console_makes(pod, monkeypatch):
    def s3(request, respond):
        """The real server keeps objects as files, so it cannot have a name that ends with a slash."""
        if "list-type" in request["QUERY_STRING"]:
            entry = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            listed = "".join(entry.format(name, len(data)) for name, data in objects.items())
            data = f"<ListBucketResult>{listed}</ListBucketResult>".encode()
        else:
            data = objects.get(request["PATH_INFO"].removeprefix("/bucket/"))
        respond("404 Not Found" if data is None else "200 OK", [])
        return [data or b""]

    objects = {"site/": b"", "site/css/": b"", "site/css/a.css": b"style", "site/css/unused/": b"", "site/empty": b""}
    with serving(s3) as endpoint:
        for name, value in s3_variables(endpoint).items():
            monkeypatch.setenv(name, value)
        # The second time is a retry on a claim.
        for _ in range(2):
            copy = pod.fetch("copy", bucket="s3://bucket/site/")
    assert ((copy / "css/a.css").read_text(), (copy / "empty").read_text()) == ("style", "")
    assert os.listdir(copy / "css/unused") == []


def test_a_retried_checkout_restores_the_repositorys_files_and_keeps_the_others(pod, tmp_path):
    someone, origin = b"A <a@example.com>", porcelain.init(tmp_path / "origin")
    (tmp_path / "origin/version").write_text("1")
    porcelain.add(origin, [tmp_path / "origin/version"])
    porcelain.commit(origin, "1", author=someone, committer=someone)
    (pod.volume / "lost+found").mkdir()
    with origin, serving(make_wsgi_chain(DictBackend({"/": origin}))) as url:
        with pytest.raises(SystemExit, match="no branch or tag"):
            pod.fetch("", git=url, revision="later", step="run/build")
        pod.fetch("", git=url, step="run/build")
        (pod.volume / "version").write_text("edited")
        (pod.volume / "built").mkdir()
        (pod.volume / "built/link").symlink_to(tmp_path / "origin")
        (pod.volume / "link").symlink_to(tmp_path / "origin")
        with pytest.raises(SystemExit, match="empty directory"):
            pod.fetch("", git=url, step="run/test")
        assert (pod.volume / "version").read_text() == "edited"
        pod.fetch("", git=url, step="run/build")
    assert sorted(os.listdir(pod.volume)) == [".git", "built", "link", "lost+found", "version"]
    assert (pod.volume / "version").read_text() == (tmp_path / "origin/version").read_text() == "1"
