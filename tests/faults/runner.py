"""The simulation's stories and audit, on a rig of real processes, while faults come one after another."""

import asyncio
import itertools
import random
import time
import traceback
from collections import Counter

import perdure
from perdure_protocol.calls import admin
from tests.support.processes import eventually
from tests.workload.audit import Audit
from tests.workload.scenarios import POLICY, SCENARIOS, Scenario, ask

# Far below an activity's timeout, and far above what the faults can excuse.
_STORY_SECONDS = 600
# Between the monotonic clock and the wall clock of one machine.
_SKEW_SECONDS = 0.01
_MAX_FAILURES = 20


class FaultRunner:
    def __init__(self, testbed, random, workflows, faults, longest_fault):
        self.struck = Counter()
        self.audit = Audit()
        self._testbed = testbed
        self._random = random
        self._workflows = workflows
        self._faults = faults
        self._longest_fault = longest_fault
        self._numbers = itertools.count()
        self._deleted = []
        self._failed = []
        self._began = time.monotonic()

    async def run(self, journal, at_once):
        clients = [
            await perdure.Client.connect(each, timeout=60, patience=_STORY_SECONDS) for each in self._testbed.addresses
        ]
        await ask(clients[0], admin.SET_POLICY, name="limit", policy=POLICY)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._strike())
            for client in itertools.islice(itertools.cycle(clients), at_once):
                group.create_task(self._run_scenarios(client))
        assert not self._failed, f"Stories failed: {self._failed}"
        self.audit.check_journal(journal.lines())
        for client in clients:
            await self._read_model_converges(client)
            await client.close()
        for log in self._testbed.logs:
            errors = [line for line in log.read_text().splitlines() if " ERROR " in line or "Traceback" in line]
            assert not errors, f"{log} has errors, such as: {errors[0]}"

    async def _run_scenarios(self, client):
        while len(self.audit.workflows) < self._workflows or self.struck.total() < self._faults:
            assert len(self._failed) < _MAX_FAILURES, f"Stories failed: {self._failed}"
            plot, randomness = self._random.choice(SCENARIOS), random.Random(self._random.random())
            id = f"{plot.__name__}-{next(self._numbers)}"
            scenario = Scenario(
                client, id, randomness, randomness.choice([0.3] * 9 + [8]), _SKEW_SECONDS, large_share=0.001
            )
            try:
                async with asyncio.timeout(_STORY_SECONDS):
                    await plot(scenario)
                    await self.audit.follow_scenario(scenario)
            except Exception as error:
                # A long run goes on, so that it shows all that it can.
                print(f"The story {id} failed:", "".join(traceback.format_exception(error)), flush=True)
                self._failed.append(id)
            self._deleted += scenario.deleted

    async def _strike(self):
        """Every kind comes in turn. They keep pace with the workflows, so that the last of those meet faults too."""
        for name in itertools.islice(itertools.cycle(self._testbed.faults), self._faults):
            due = max(len(self.audit.workflows) + 1, self._workflows * self.struck.total() // self._faults)
            await eventually(lambda due=due: len(self.audit.workflows) >= due, _STORY_SECONDS, "progress")
            seconds = self._random.uniform(0.3, 1) * self._longest_fault
            done = len(self.audit.workflows)
            print(f"{time.monotonic() - self._began:6.0f} s, {done} workflows: {name} for {seconds:.1f} s", flush=True)
            await asyncio.to_thread(self._inflict, name, seconds)
            self.struck[name] += 1

    def _inflict(self, name, seconds):
        for process in self._testbed.processes:
            assert process.running, f"A process ended by itself; see {process.log}"
        with self._testbed.faults[name]():
            time.sleep(seconds)

    async def _read_model_converges(self, client):
        for _ in range(30):
            if not (differences := await self.audit.unlisted(client, self._deleted)):
                return
            await asyncio.sleep(1)
        raise AssertionError(f"The read model differs on {len(differences)} runs, such as {differences[:5]}")
