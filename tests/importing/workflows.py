"""Workflows on Temporal's SDK, which begin on Temporal and finish on Perdure. Each returns the signals that it got."""

import asyncio
from collections import Counter
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

QUEUE = "moving"
# A lost attempt is tried again after this long.
_STEP = {"start_to_close_timeout": timedelta(seconds=20)}
_SIGNALS_PER_RUN = 3


class Activities:
    """One set for each engine's worker."""

    def __init__(self, engine):
        self.engine = engine
        # How often each step of each workflow has run, by (workflow id, step).
        self.performed = Counter()
        # The workflows whose `stubborn` or `external` has been attempted.
        self.attempted = set()

    @activity.defn
    async def step(self, name: str) -> str:
        self.performed[activity.info().workflow_id, name] += 1
        return f"{name} on {self.engine}"

    @activity.defn
    async def stubborn(self) -> list:
        """Fails on Temporal. On Perdure, it tells what it knows of the earlier attempts."""
        info = activity.info()
        if self.engine == "temporal":
            activity.heartbeat("halfway")
            self.attempted.add(info.workflow_id)
            raise ApplicationError("not here")
        return [info.attempt > 1, *info.heartbeat_details]

    @activity.defn
    async def external(self) -> str:
        self.attempted.add(activity.info().workflow_id)
        activity.raise_complete_async()


class Listener:
    def __init__(self):
        self.got = []
        self.is_told_to_finish = False

    @workflow.signal
    def add(self, number: int):
        self.got.append(number)

    @workflow.signal
    def finish(self):
        self.is_told_to_finish = True

    async def until_finish(self, **more):
        await workflow.wait_condition(lambda: self.is_told_to_finish)
        return {"got": self.got, **more}

    def step(self, name):
        return workflow.execute_activity("step", name, **_STEP)


@workflow.defn
class Plain(Listener):
    @workflow.run
    async def run(self):
        first = await self.step("first")
        await self.until_finish()
        return {"got": self.got, "steps": [first, await self.step("last")]}


@workflow.defn
class Busy(Listener):
    """Runs an activity for each signal."""

    @workflow.run
    async def run(self):
        done = 0
        while done < len(self.got) or not self.is_told_to_finish:
            await workflow.wait_condition(lambda done=done: done < len(self.got) or self.is_told_to_finish)
            for number in self.got[done:]:
                await self.step(f"signal {number}")
                done += 1
        return {"got": self.got}


@workflow.defn
class Sleeper(Listener):
    @workflow.run
    async def run(self, seconds: float):
        began = workflow.time()
        await asyncio.sleep(seconds)
        return await self.until_finish(slept_enough=workflow.time() - began >= seconds)


@workflow.defn
class Retrying(Listener):
    @workflow.run
    async def run(self, seconds: float):
        policy = RetryPolicy(initial_interval=timedelta(seconds=seconds), backoff_coefficient=1)
        attempts = await workflow.execute_activity("stubborn", retry_policy=policy, **_STEP)
        return await self.until_finish(attempts=attempts)


@workflow.defn
class SecondTry(Listener):
    """Its first run fails at once, and the workflow's retry policy starts another."""

    @workflow.run
    async def run(self):
        if workflow.info().attempt == 1:
            raise ApplicationError("first try")
        await self.step("first")
        return await self.until_finish(attempt=workflow.info().attempt)


@workflow.defn
class Relay(Listener):
    @workflow.run
    async def run(self, earlier: list[int]):
        await workflow.wait_condition(lambda: self.is_told_to_finish or len(self.got) >= _SIGNALS_PER_RUN)
        if not self.is_told_to_finish:
            workflow.continue_as_new(earlier + self.got)
        return {"got": earlier + self.got}


@workflow.defn
class Updated(Listener):
    @workflow.update
    async def hold(self) -> str:
        await self.until_finish()
        return "held"

    @workflow.run
    async def run(self):
        await workflow.wait_condition(lambda: self.is_told_to_finish and workflow.all_handlers_finished())
        return {"got": self.got}


@workflow.defn
class Parent(Listener):
    """Has a child for each parent-close policy that it is given, and passes `finish` on to them."""

    @workflow.run
    async def run(self, policies: list[str], queue: str = QUEUE):
        children = [
            await workflow.start_child_workflow(
                Plain.run,
                id=f"{workflow.info().workflow_id}/{policy}",
                task_queue=queue,
                parent_close_policy=workflow.ParentClosePolicy[policy],
            )
            for policy in policies
        ]
        await self.step("first")
        await self.until_finish()
        for child in children:
            await child.signal("finish")
        return {"got": self.got, "children": [(await child)["steps"][1] for child in children]}


@workflow.defn
class Awaiting(Listener):
    """Its activity runs until someone completes it by its id."""

    @workflow.run
    async def run(self):
        timeout = timedelta(hours=1)
        answer = await workflow.execute_activity("external", activity_id="external", start_to_close_timeout=timeout)
        return await self.until_finish(answer=answer)


WORKFLOWS = [Plain, Busy, Sleeper, Retrying, SecondTry, Relay, Updated, Parent, Awaiting]


def worker(client, activities, queue=QUEUE, workflows=WORKFLOWS, **options):
    return Worker(
        client,
        task_queue=queue,
        workflows=workflows,
        activities=[activities.step, activities.stubborn, activities.external],
        workflow_runner=UnsandboxedWorkflowRunner(),
        graceful_shutdown_timeout=timedelta(seconds=30),
        # On a busy machine the SDK would take a slow task for a deadlock.
        debug_mode=True,
        **options,
    )
