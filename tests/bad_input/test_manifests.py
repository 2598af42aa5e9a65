"""A damaged manifest is either still good, or refused with its file's name."""

import asyncio
import copy
import datetime
import math
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from perdure_model.resources.manifests import load_manifests
from perdure_operator.reconcilers.dry_run import dry_run
from tests.bad_input.seeded import seeded
from tests.support.caps import within_caps

TEXTS = [path.read_text() for path in sorted((Path(__file__).parents[2] / "examples").glob("*/*.yaml"))]
TEXTS = [text for text in TEXTS if "apiVersion: perdure.io" in text]
FILES = [list(yaml.safe_load_all(text)) for text in TEXTS]

WRONG = [None, True, 0, -1, 2**70, 1.5, math.inf, math.nan, [], [None], [[]], {}, {1: 2}, {None: None}, {"$ref": "#"}]
WRONG += [
    "",
    " ",
    "\0",
    "../x",
    "日本",
    "x" * 5000,
    "${",
    "${}",
    "${steps}",
    "${1/0}",
    "-1s",
    "9" * 30 + "h",
    "(",
    "* *",
]
WRONG += [b"\xff", datetime.date(1, 1, 1), datetime.datetime(9999, 12, 31, 23, 59), {"a", "b"} - {"b"}]
DEBRIS = [b"\xff", b"\0", b"\t", b"---\n", b"&a [*a]", b"*b", b"<<: 1\n", b"? [a]\n", b"!!int x", b"!x ", b'"\\ud800"']
DEBRIS += [b"[" * 5000, b"- " * 5000, b"9" * 5000, b"2026-02-30", b"0x_", b"1:2:3", b"=", b"!!binary %", b"%YAML 9\n"]


def slots(value):
    """Every container, with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from slots(value[key])


PARTS = [container[key] for container, key in slots(FILES)]
NAMES = sorted({key for _, key in slots(FILES) if isinstance(key, str)})


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("manifests") / "damaged.yaml"


def check(file, content):
    file.write_bytes(content)
    with within_caps():
        loaded = load_manifests([file])
        findings = [] if loaded.errors else asyncio.run(dry_run(loaded.resources))
    for report in [*loaded.errors, *(manifest.location.report(error) for manifest, error, _ in findings)]:
        assert report.startswith(str(file))


@seeded(200)
@given(st.sampled_from(FILES), st.randoms(use_true_random=True))
def test_wrong_values(file, documents, random):
    documents = copy.deepcopy(documents)
    for _ in range(random.randint(1, 3)):
        container, key = random.choice(list(slots(documents)))
        if isinstance(container, dict) and random.random() < 0.3:
            key = random.choice(NAMES)
        container[key] = copy.deepcopy(random.choice(random.choice([WRONG, WRONG, PARTS])))
    check(file, yaml.safe_dump_all(documents, sort_keys=False).encode())


@seeded(200)
@given(st.sampled_from(TEXTS), st.randoms(use_true_random=True))
def test_wrong_text(file, text, random):
    content = text.encode()
    values = [place + 2 for place in range(len(content)) if content.startswith(b": ", place)]
    start = random.choice(random.choice([values, range(len(content))]))
    end = random.choice([start, start + 3, content.find(b"\n", start), len(content)])
    check(file, content[:start] + random.choice(DEBRIS) + content[end:])
