"""A run's data never chooses the host that gets a Secret."""

import pytest

from perdure_model.definition import DefinitionSpec, find_problems
from perdure_model.definition.hosts import is_host_allowed

TOKEN = {"Authorization": "Bearer ${secrets.api.token}"}


def problem_paths(**http):
    found = find_problems(DefinitionSpec.model_validate({"steps": [{"name": "call", "http": http}]}))
    return [problem.path.removeprefix("steps[0].http.") for problem in found]


@pytest.mark.parametrize(
    "url",
    [
        "${input.url}",
        "${input.base}@api.example.com/",
        "https://${input.host}/orders",
        "https://${input.tenant}.example.com/",
        "https://api.example.com${input.path}",
        "https://api.example.com:${input.port}/",
        "https://api.example.com@${input.host}/",
        "https:///${input.host}/",
        "${secrets.api.base}${input.path}",
        "${secrets.api.scheme}://${input.host}/",
    ],
)
def test_a_host_that_an_expression_chooses_needs_a_list(url):
    assert problem_paths(url=url, headers=TOKEN) == ["url"]
    assert problem_paths(url=url, headers=TOKEN, allowedHosts=["api.example.com"]) == []


@pytest.mark.parametrize(
    "url",
    [
        "https://api.example.com/${input.path}",
        "https://api.example.com?next=https://${input.host}/",
        "https://${input.user}:${secrets.api.password}@api.example.com/",
        "https://${secrets.api.host}/${input.path}",
        "${secrets.api.base}/${input.path}",
    ],
)
def test_a_fixed_host_needs_no_list(url):
    assert problem_paths(url=url, headers=TOKEN) == []


def test_a_secret_counts_wherever_it_is():
    assert problem_paths(url="${input}") == []
    assert problem_paths(url="${input}/?key=${secrets.api.token}") == ["url"]
    assert problem_paths(url="${input}", body={"deep": ["${secrets.api.token}"]}) == ["url"]
    assert problem_paths(url="https://example.com/", headers=TOKEN | {"Host": "${input}"}) == ["headers.Host"]


@pytest.mark.parametrize("pattern", ["*", "${input.host}", "example.com/path", "user@example.com", "api.*.com", ""])
def test_a_list_holds_only_hosts(pattern):
    assert problem_paths(url="${input}", allowedHosts=[pattern]) == ["allowedHosts[0]"]


@pytest.mark.parametrize(
    ("scheme", "host", "port", "allowed"),
    [
        ("https", "API.example.com", 443, True),
        ("https", "a.b.shops.test", 443, True),
        ("http", "billing", 8080, True),
        ("http", "::1", 80, True),
        ("http", "api.example.com", 80, False),
        ("http", "api.example.com", 443, False),
        ("https", "api.example.com", 8443, False),
        ("https", "api.example.com.other.test", 443, False),
        ("https", "shops.test", 443, False),
        ("https", "workshops.test", 443, False),
        ("https", "other.test%2F.shops.test", 443, False),
    ],
)
def test_what_a_list_allows(scheme, host, port, allowed):
    patterns = ["api.example.com", "*.shops.test", "http://billing:8080", "http://[::1]"]
    assert is_host_allowed(patterns, scheme, host, port) == allowed
