"""YAML means what it means to kubectl 1.34."""

import json

import pytest

from perdure_model.resources.documents import UnreadableError, read_documents
from perdure_model.resources.nulls import with_applied_nulls


def read(text):
    [document] = read_documents(text.encode())
    return document.value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:\t1", {"a": 1}),
        ("a: [x,\tw]\t# comment\nb: z\t\n", {"a": ["x", "w"], "b": "z"}),
        ("[&n 1, *n, &n 2, *n]", [1, 1, 2, 2]),
        ("a: &n [&n 1, *n]\nb: *n", {"a": [1, 1], "b": 1}),
        ("""[é, "a\\\\/b", 'a\\/b', "a?b", ! 12]""", ["é", "a\\/b", "a\\/b", "a?b", "12"]),
        ("a: http://host/path?query", {"a": "http://host/path?query"}),
        ("{a: 1, b: 2, <<: {a: null}}", {"b": 2}),
        ("[100000000000000000000000, 18446744073709551616]", [1e23, 2.0**64]),
    ],
)
def test_what_kubectl_takes_is_read(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('é: 😀\na: "x\\/y"', r"escape \\/"),
        ("a: 1\nb: {url: http://host/path?query}", "only in quotes"),
        ("a: 1\nparcel: 9400111899223197428491", "would round 9400111899223197428491"),
        ("é:\n\tb: 1", r"'\\t' cannot start a key or a value"),
        ("a: 1\nid: 18446744073709551615", "would round"),
    ],
)
def test_what_kubectl_would_refuse_or_alter_is_refused(text, message):
    with pytest.raises(UnreadableError, match=message) as raised:
        read(text)
    assert raised.value.line == 2


LONG = "x" * 100_000


@pytest.mark.parametrize(
    "text",
    [
        f"[&s {LONG}" + ", *s" * 200 + "]",
        f"[&m {{? {LONG} : 1}}" + ", {<<: *m}" * 200 + "]",
        f"[&s {LONG}, &l [" + "*s, " * 20 + "]" + ", *l" * 20 + "]",
        (f"---\n[&s {LONG}" + ", *s" * 20 + "]\n") * 10,
    ],
    ids=["string", "merged key", "nested", "several documents"],
)
def test_aliases_cannot_repeat_text_without_bound(text):
    with pytest.raises(UnreadableError, match="expands to more than 16 MiB"):
        read_documents(text.encode())


SCHEMA = {"properties": {"a": {"default": None}, "b": {"default": {"c": None}}}, "anyOf": [{"const": None}]}
PRUNED = {"properties": {"a": {}, "b": {"default": {}}}, "anyOf": [{}]}


@pytest.mark.parametrize(
    "around",
    [
        lambda schema: {"spec": {"inputSchema": schema}},
        lambda schema: {"spec": {"definition": {"inputSchema": schema}}},
        lambda schema: {"items": [{"spec": {"template": {"spec": {"definition": {"inputSchema": schema}}}}}]},
    ],
)
def test_a_schema_keeps_the_nulls_that_are_data(around):
    written = json.dumps(around(SCHEMA | {"description": None}))
    assert read(written) == read(f"# YAML\n{written}") == around(SCHEMA)
    assert with_applied_nulls(around(PRUNED), written) == around(SCHEMA)


def test_other_nulls_are_dropped():
    assert read(json.dumps({"spec": {"input": {"inputSchema": SCHEMA}}})) == {
        "spec": {"input": {"inputSchema": PRUNED}}
    }


def test_the_annotation_never_overrides_what_is_stored():
    stored = {"spec": {"inputSchema": {"properties": {"a": {"default": 1}}}}}
    for annotation in (json.dumps({"spec": {"inputSchema": SCHEMA}}), '["inputSchema"]', '{"inputSchema"'):
        assert with_applied_nulls(stored, annotation) == stored
