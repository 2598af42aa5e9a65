"""ConfigMap values in expressions, with a fake in place of the API server. `tests/e2e` has the real one."""

import contextlib

import pytest

from perdure.definitions import kube
from perdure.testing import Environment
from tests.integration.worker_runtime.definitions.conftest import QUEUE, Engine


class Api:
    def __init__(self):
        self.reads = []

    async def get(self, resource, name):
        self.reads.append((resource, name))
        return {"data": {"size": "3", "log.level": "debug"}} if name == "settings" else None


@pytest.fixture
def api(monkeypatch):
    api = Api()
    monkeypatch.setattr(kube, "connect", lambda namespace: contextlib.nullcontext(api))
    return api


@pytest.fixture
async def engine():
    async with Environment() as env:
        engine = Engine(env.client)
        await env.serve(*engine.activities(), task_queue=QUEUE)
        yield engine


async def test_a_run_reads_a_config_map_once(engine, api):
    result = await engine.run("""
    templates: [{name: level, set: "${configMaps.settings['log.level']}"}]
    steps:
    - {name: a, forEach: {items: [1, 2, 3]}, use: {template: level}}
    - {name: b, forEach: {items: "${lists.range(int(configMaps.settings.size))}"}, set: "${item}"}
    output: ["${steps.a.output}", "${steps.b.output}", "${has(configMaps.settings.other)}"]
    """)
    assert result == [["debug"] * 3, [0, 1, 2], False]
    assert api.reads == [("configmaps", "settings")]


async def test_the_output_alone_reads_one(engine, api):
    assert await engine.run("{steps: [{name: a, set: 1}], output: '${configMaps.settings.size}'}") == "3"


async def test_a_missing_config_map_fails_its_step(engine, api):
    failure = await engine.failure(await engine.start("steps: [{name: a, set: '${configMaps.absent.key}'}]"))
    assert failure.message == "Step a failed: There is no ConfigMap absent in the namespace default."
