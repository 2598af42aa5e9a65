"""However transitions fall into commits, the records rebuild the run. The driver compares after each commit."""

import contextlib
import random

import pytest

from perdure_protocol.errors import CallError
from tests.support import temporal_messages as messages
from tests.support.temporal_messages import names, schedule_activity, start_timer
from tests.unit.controller.machine.driver import WorkflowBusy, start, started


def test_an_id_that_is_reused_within_one_commit_survives_a_reload():
    workflow = started(schedule_activity("a"), start_timer("t", 1))
    first = workflow.take_activity("a")
    workflow.signal()
    workflow.take_task()
    with workflow.in_one_commit():
        workflow.complete_activity(first)
        workflow.wait(1)
        workflow.finish(schedule_activity("a"), start_timer("t", 1))
    workflow.reload()
    workflow.news()
    workflow.complete_activity(workflow.take_activity("a"))
    workflow.wait(1)
    assert workflow.news() == "ActivityTaskStarted ActivityTaskCompleted TimerFired"


class Player:
    """Does things in any order, including things that are refused."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.workflow = start(workflow_run_timeout=10_000)
        self.holds_task = False
        self.activities = []
        self.signals = 0

    def move(self):
        workflow = self.workflow
        moves = [self.work] * 5 + [self.do_activity] * 3 + [self.signal, self.hear, self.update, self.wait]
        moves += [self.random.choice([workflow.pause, *[workflow.unpause] * 3, workflow.cancel])]
        with contextlib.suppress(CallError, WorkflowBusy):
            self.random.choice(moves)()

    def signal(self):
        self.workflow.signal(request_id=str(self.signals))
        self.signals += 1

    def update(self):
        self.workflow.update(self.random.choice("uvwxyz"))

    def wait(self):
        self.workflow.wait(self.random.choice([0.5, 3, 11]))

    def hear(self):
        if self.workflow.owed():
            self.workflow.hear_answer(self.random.choice([None, CallError("Refused")]))

    def work(self):
        workflow, pick = self.workflow, self.random.choice
        if {"orders", "mine"} & set(workflow.offers()):
            self.holds_task = True
            workflow.take_task()
        elif self.holds_task and self.random.random() < 0.2:
            workflow.fail_task()
        elif self.holds_task:
            id = pick("abc")
            commands = [
                schedule_activity(id, task_queue={"name": f"for-{id}"}, heartbeat_timeout=5),
                messages.cancel_activity(self.activities[-1].scheduled_event_id if self.activities else 5),
                start_timer(id, 2),
                messages.cancel_timer(id),
                messages.start_child(id),
                messages.signal_other(id),
            ]
            answers = [pick([messages.accept, messages.reject, messages.respond])(pick("uvwxyz"))]
            workflow.finish(
                *self.random.sample(commands, pick([0, 1, 1, 2])),
                messages=pick([answers, [], []]),
                sticky=pick(["", "mine"]),
            )

    def do_activity(self):
        workflow = self.workflow
        if waiting := [queue for queue in workflow.offers() if queue.startswith("for-")]:
            self.activities.append(workflow.take_activity(waiting[0].removeprefix("for-")))
        elif self.activities:
            answers = [workflow.complete_activity, workflow.fail_activity, workflow.heartbeat, workflow.hand_back]
            self.random.choice(answers)(self.random.choice(self.activities[-2:]))


@pytest.mark.parametrize("seed", range(25))
def test_any_order_of_requests_is_rebuilt_from_its_records_and_loses_no_signal(seed):
    player = Player(seed)
    workflow = player.workflow
    for _ in range(60):
        with workflow.in_one_commit():
            for _ in range(player.random.randint(1, 6)):
                player.move()
        if player.random.random() < 0.1:
            workflow.reload()
    workflow.terminate()
    assert names(workflow.history).split().count("ExecutionSignaled") == player.signals > 0
