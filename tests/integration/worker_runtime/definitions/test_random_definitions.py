"""Random nests of groups, loops, locks and failures keep their promises, wherever the run continues as new."""

import itertools
import json
import random
from collections import Counter

import pytest

import perdure
from perdure.definitions import run_limits
from perdure.testing import Environment
from tests.integration.worker_runtime.definitions.conftest import QUEUE, Engine


def note(*parts):
    return {"activity": {"name": "note", "input": " ".join(parts)}}


class Generator:
    """Each activity notes what it is, and a place that is different for each step, item and iteration."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = (f"s{number}" for number in itertools.count())
        self.templates = []

    def chance(self, share):
        return self.random.random() < share

    def steps(self, place, depth, locked=False):
        return [self.step(place, depth, locked) for _ in range(self.random.randint(1, 3))]

    def step(self, place, depth, locked):
        name = next(self.names)
        step, place = {"name": name, "continueOnError": self.chance(0.3)}, f"{place}/{name}"
        if self.chance(0.3):
            step["dependsOn"] = []
        if self.chance(0.3):
            step["forEach"] = {
                "items": [0, 1, 2],
                "parallelism": self.random.randint(1, 3),
                "failFast": self.chance(0.5),
            }
            place += "[${index}]"
        if self.chance(0.15):
            step["timeout"] = f"{self.random.randint(1, 5)}h30m"
        if not locked and (locked := self.chance(0.15)):
            step["lock"] = {"name": "x", "limit": self.random.randint(1, 2)}
        if depth and self.chance(0.6):
            if self.chance(0.3):
                step["repeat"] = {"until": "${iteration == 1}", "every": self.random.choice(["0s", "1h"])}
                place += "#${iteration}"
            if self.chance(0.7):
                return step | self.group(place, depth - 1, locked)
            self.templates.append({"name": name} | self.group("${input}", depth - 1, locked))
            return step | {"use": {"template": name, "input": place}}
        if self.chance(0.15):
            return step | {"fail": {"message": "Broken"}}
        if self.chance(0.3):
            return step | {"sleep": "1h"}
        return step | note("do", place) | {"compensate": note("undo", place)}

    def group(self, place, depth, locked):
        named, opening, closing = next(self.names), next(self.names), next(self.names)
        inner = self.steps(f"${{steps.{named}.output}}", depth, locked)
        for step in inner:
            if "dependsOn" in step:
                step["dependsOn"] = [opening]
        return {
            "steps": [{"name": named, "set": place}, {"name": opening, **note("open", place)}, *inner],
            "failFast": self.chance(0.6),
            "finally": [{"name": closing, **note("close", place, "${group.outcome}")}],
        }


@pytest.mark.parametrize("seed", range(12))
async def test_each_group_is_closed_and_each_step_is_done_and_undone_once(seed, monkeypatch):
    generator = Generator(seed)
    monkeypatch.setattr(run_limits, "LONG_HISTORY_EVENTS", generator.random.randint(15, 80))
    definition = {"steps": generator.steps("", 3), "templates": generator.templates, "timeout": "9h45m"}
    async with Environment() as env:
        engine = Engine(env.client)
        await env.serve(*engine.activities(), task_queue=QUEUE)
        handle = await engine.start(json.dumps(definition))
        try:
            await engine.result(handle)
            succeeded = True
        except perdure.WorkflowFailed:
            succeeded = False
    entries = [entry.split() for entry in engine.log]
    assert max(Counter((what, place) for what, place, *_ in entries).values(), default=1) == 1
    places = {kind: {place for what, place, *_ in entries if what == kind} for kind in ("do", "undo", "open", "close")}
    assert places["open"] <= places["close"]
    failed_groups = tuple(f"{entry[1]}/" for entry in entries if entry[0] == "close" and entry[2] != "Succeeded")
    to_undo = {place for place in places["do"] if not succeeded or place.startswith(failed_groups)}
    assert places["undo"] & places["do"] == to_undo
