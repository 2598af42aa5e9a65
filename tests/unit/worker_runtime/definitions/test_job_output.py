"""A script's result, and the pages of a log."""

import subprocess

import pytest

from perdure import ApplicationError
from perdure.definitions.containers.job_logs import read_page
from perdure.definitions.containers.lines import lines_of
from perdure.definitions.containers.results import (
    DIRECTORY_RESULT_PROGRAM,
    MAX_RESULT_BYTES,
    RESULT_PROGRAM,
    parse_result,
)
from perdure.definitions.masking import SecretMasker
from perdure_model.presentation.step_logs import LogCursor, LogRequest
from perdure_protocol.limits import PAYLOAD_BYTES


@pytest.fixture
def result_of(tmp_path):
    def result_of(content, result_format, cut=None):
        (tmp_path / "result").write_bytes(content)
        log = subprocess.check_output(["sh", "-c", RESULT_PROGRAM, "sh", tmp_path / "result"])
        mask = SecretMasker()
        mask.add(b"s3cret")
        return parse_result(log[:cut], result_format, mask)

    return result_of


def test_a_result_is_read_in_its_format_and_masked(result_of):
    assert result_of("é s3cret\n\n".encode(), "text") == "é ***\n"
    assert result_of(b"a\n\nb\n", "lines") == ["a", "", "b"]
    assert result_of(b"", "lines") == []
    assert result_of(b'{"a": ["s3cret", 1]}', "json") == {"a": ["***", 1]}
    assert len(result_of(b"x" * MAX_RESULT_BYTES, "text")) == MAX_RESULT_BYTES


@pytest.mark.parametrize(
    ("content", "cut", "message"),
    [(b"1" * (MAX_RESULT_BYTES + 1), None, "larger than 1 MiB"), (b"\xff", None, "UTF-8"), (b"123456", 4, "is lost")],
    ids=["large", "binary", "cut"],
)
def test_a_result_that_is_not_whole_text_fails(result_of, content, cut, message):
    with pytest.raises(ApplicationError, match=message):
        result_of(content, "json", cut)


def test_a_directory_gives_its_files_by_name(tmp_path):
    def result(result_format, cut=None):
        log = subprocess.check_output(["sh", "-c", DIRECTORY_RESULT_PROGRAM, "sh", f"{tmp_path}/"])
        mask = SecretMasker()
        mask.add(b"s3cret")
        return parse_result(log[:cut], result_format, mask)

    assert result("text") == {}
    (tmp_path / "folder").mkdir()
    for name, text in {"-n $(id)": "1\n", "é" * 100: '"s3cret"', ".hidden": "2"}.items():
        (tmp_path / name).write_text(text)
    assert result("json") == {"-n $(id)": 1, "é" * 100: "***"}
    with pytest.raises(ApplicationError, match="is lost"):
        result("json", cut=-4)
    (tmp_path / "empty").touch()
    assert result("text")["empty"] == ""
    for name in "abc":
        (tmp_path / name).write_bytes(b"x" * MAX_RESULT_BYTES)
        with pytest.raises(ApplicationError, match="larger than 1 MiB"):
            result("text")


def log_of(texts, per_second):
    stamp = "2030-01-01T00:00:{:02}.{:09}Z {}\n".format
    return "".join(stamp(*divmod(index, per_second), text) for index, text in enumerate(texts)).encode()


async def page_of(log, after, is_saved, has_ended=True, tail=None):
    async def chunks():
        for start in range(after.offset, len(log), 5000):
            yield log[start : start + 5000]

    request = LogRequest(job="job", after=after, tail=tail)
    return await read_page(lines_of(chunks()), request, is_saved=is_saved, has_ended=has_ended)


@pytest.mark.parametrize("live_pages", [0, 2, 100])
async def test_each_line_is_read_once_from_the_pod_and_then_from_the_copy(live_pages):
    texts = [f"{index:0100}" for index in range(12_000)]
    log, read, after, pages = log_of(texts, per_second=3500), [], LogCursor(), 0
    while after:
        page = await page_of(log, after, is_saved=pages >= live_pages)
        read, after, pages = read + page.text.splitlines(), page.next, pages + 1
    assert (read, pages) == (texts, 5)


async def test_a_tail_is_followed_by_what_comes_later():
    first = await page_of(log_of("abcde", 3), LogCursor(), False, has_ended=False, tail=2)
    later = await page_of(log_of("abcdefg", 3), first.next, False)
    assert (first.text, first.full, later.text, later.next) == ("d\ne\n", False, "f\ng\n", None)


@pytest.mark.parametrize("tail", [None, 100])
async def test_a_page_of_long_binary_lines_fits_in_a_payload(tail):
    page = await page_of(log_of(["\1" * 100_000] * 30, 30), LogCursor(), False, tail=tail)
    assert page.text.endswith("\1...\n")
    assert len(page.model_dump_json()) < PAYLOAD_BYTES
