"""One seed: a cluster, some stories and some faults. Then all is healed, and every story must end well."""

import asyncio
import contextlib
import gc
import logging
import random
import sys
import traceback
from collections import Counter
from typing import NamedTuple
from unittest import mock

from tests.simulation.cluster import Cluster
from tests.simulation.faults import MOST_SKEW_SECONDS, Nemesis
from tests.simulation.inspector import Inspector
from tests.simulation.machines import Machine, Universe
from tests.workload import workflows
from tests.workload.audit import Audit
from tests.workload.stories import STORIES, Story, delete

# For the stories to end, from the healing. It is far below an activity's timeout.
_PROGRESS_SECONDS = 240
_CONVERGENCE_SECONDS = 30

# A few runs never reach the engine's thresholds, so seeds lower them. None leaves one as it is.
_THRESHOLDS = {
    ("perdure_protocol.names", "SHARDS"): [*[4, 8] * 20, None],
    ("perdure_controller.host.sealing", "_RECORDS_PER_SNAPSHOT"): [None, 1, 3],
    ("perdure_controller.storage.values", "_INLINE_BYTES"): [None, None, 600],
    ("perdure_controller.host.events", "PAGE_BYTES"): [None, None, 500],
    ("perdure_controller.queues.housekeeping", "_CAPACITY"): [None, None, 0],
    ("perdure_controller.queues.housekeeping", "_RECENT_BYTES"): [None, 0],
    ("perdure_matching.partition", "WINDOW"): [None, None, 4],
}


class Outcome(NamedTuple):
    violation: str | None
    trace: str
    faults: Counter
    runs: int
    seconds: float


def simulate(seed, show=None):
    universe = Universe(seed, show)
    journal = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(_errors_as_violations(universe))
        stack.enter_context(mock.patch.object(workflows, "note", journal.append))
        for (module, name), values in _THRESHOLDS.items():
            if (value := universe.random.choice(values)) is not None:
                universe.note(name, "=", value)
                _replace(stack, module, name, value)
        # When the collector runs depends on what the process did before.
        gc.disable()
        stack.callback(gc.enable)
        cluster = Cluster(universe)
        stack.callback(cluster.store.database.close)
        stack.callback(universe.end)
        inspector = Inspector(cluster)
        for process in cluster.processes:
            process.start()
        machine = Machine(universe, "client")
        universe.run(until=machine.create_task(_reporting(universe, _direct(cluster, machine, inspector, journal))))
        violation = next(iter(universe.violations), None)
        return Outcome(violation, universe.trace.hexdigest(), universe.faults, len(inspector.histories), universe.now)


async def _direct(cluster, machine, inspector, journal):
    universe, audit, nemesis = cluster.universe, Audit(), Nemesis(cluster)
    choices = universe.random
    stormy_seconds, longest = choices.choice([3, 10, 20]), choices.choice([1, 4, 10])
    unfinished = {}

    async def tell(plot, story):
        unfinished[story.id] = None
        await asyncio.sleep(choices.uniform(0, stormy_seconds * 0.7))
        await plot(story)
        for run_id in story.runs:
            await audit.follow(story.client, story.id, run_id)
        del unfinished[story.id]

    clients = [cluster.client(machine) for _ in range(2)]
    stories, telling = [], []
    for number, plot in enumerate(choices.choices(STORIES, k=choices.randint(2, 6))):
        randomness = random.Random(choices.random())
        stories.append(
            Story(choices.choice(clients), f"{plot.__name__}{number}", randomness, longest, MOST_SKEW_SECONDS)
        )
        telling.append(machine.create_task(_reporting(universe, tell(plot, stories[-1]))))
    nemesis.begin()
    await asyncio.wait(telling, timeout=stormy_seconds)
    nemesis.heal()
    await asyncio.wait(telling, timeout=_PROGRESS_SECONDS)
    assert not unfinished, f"These never ended: {', '.join(unfinished)}"
    audit.check_journal(journal)

    deleted = [run_id for story in stories for run_id in story.deleted]
    reader = cluster.client(machine, [choices.choice(cluster.frontends)])
    await _until_none("The read model differs", lambda: audit.unlisted(reader, deleted))
    _check_no_strays(inspector, audit, stories)

    async def traces():
        await asyncio.gather(
            *(delete(reader, *name[1:]) for name in inspector.histories if name not in inspector.purged)
        )
        return [key for key in inspector.stored_keys() if any(story.id.encode() in key for story in stories)]

    await _until_none("A purge left keys", traces)


def _check_no_strays(inspector, audit, stories):
    """A run that no acknowledged start led to is a doubled start.

    Not so with a deleted id, whose request ids went with it, or a child whose parent closed before hearing of it.
    """
    excused = [story.id for story in stories if story.deleted]
    children = Counter()
    for name, events in inspector.histories.items():
        if events[0].workflow_execution_started_event_attributes.HasField("parent_workflow_execution"):
            children[name.workflow_id] += 1
            assert children[name.workflow_id] == 1, f"The child {name.workflow_id} was started twice"
        else:
            assert name.run_id in audit.runs or name.workflow_id in excused, f"No one asked for {name}"


async def _until_none(complaint, find):
    for _ in range(_CONVERGENCE_SECONDS):
        if not (found := await find()):
            return
        await asyncio.sleep(1)
    raise AssertionError(f"{complaint}: {found}")


async def _reporting(universe, work):
    try:
        await work
    except Exception:
        universe.violations.append(traceback.format_exc())


def _replace(stack, module, name, value):
    """In the module that defines it, and those that have imported it."""
    original = getattr(sys.modules[module], name)
    for each, loaded in list(sys.modules.items()):
        if each.startswith("perdure") and vars(loaded).get(name) is original:
            stack.enter_context(mock.patch.object(loaded, name, value))


@contextlib.contextmanager
def _errors_as_violations(universe):
    """No fault should make the engine log an error: that is kept for bugs."""

    class Handler(logging.Handler):
        def emit(self, record):
            if record.levelno >= logging.ERROR:
                universe.violations.append(self.format(record))
            universe.note("LOG", record.getMessage())

    root = logging.getLogger()
    with mock.patch.object(root, "handlers", [Handler(logging.WARNING)]):
        yield
