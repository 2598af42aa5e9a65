import pytest

from tests.support.s3 import serving_s3


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with serving_s3(tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def bucket(s3_server, tmp_path, monkeypatch):
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{tmp_path.name}"


@pytest.fixture(params=["directory", "s3"])
def storage(request, tmp_path):
    return str(tmp_path / "storage") if request.param == "directory" else request.getfixturevalue("bucket")
