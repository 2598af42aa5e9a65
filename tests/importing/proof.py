"""Moves runs of mixed kinds from a real Temporal server, under a flow of signals, and kills the import on the way."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta

from temporalio.api.workflowservice.v1 import SignalWorkflowExecutionRequest
from temporalio.client import WorkflowUpdateStage
from temporalio.common import RetryPolicy
from temporalio.service import RPCError, RPCStatusCode

from perdure_cli.importing.concurrency import each_of, for_each
from perdure_cli.importing.runs import STAGED_FILTER
from tests.importing import workflows
from tests.importing.workflows import QUEUE, Activities
from tests.support.processes import Process, eventually
from tests.support.tools import PERDURE

_KINDS = ("Plain", "Busy", "Sleeper", "Retrying", "SecondTry", "Relay", "Updated", "Parent", "Delayed")
# Its activity keeps the import waiting until the last kill, so that no kill can come too late.
_BLOCKER = "Awaiting-0"
_PATIENCE = 900
_AT_ONCE = 16


@dataclass
class Proof:
    source: object
    target: object
    folder: object
    runs: int
    signals_per_second: float
    sleep_seconds: float
    # Against the runbook's advice, the source's workers go on during the import.
    live_workers: bool = False
    say: object = print

    def __post_init__(self):
        self.on_source, self.on_target = Activities("temporal"), Activities("perdure")
        # A child that its parent's close cancels does not move while a worker polls for it.
        self.policies = ["TERMINATE", "ABANDON", *([] if self.live_workers else ["REQUEST_CANCEL"])]
        self.roots, self.children = [_BLOCKER], []
        for number, kind in enumerate(itertools.cycle(_KINDS)):
            if len(self.ids) >= self.runs:
                break
            self.roots.append(f"{kind}-{number}")
            self.children += [f"{kind}-{number}/{policy}" for policy in self.policies if kind == "Parent"]
        self.acknowledged = defaultdict(list)
        self.acknowledged_by = {"temporal": 0, "perdure": 0}
        self._numbers = itertools.count()
        self._is_flowing = True

    @property
    def ids(self):
        return self.roots + self.children

    async def run(self):
        async with contextlib.AsyncExitStack() as stack:
            source_workers = await stack.enter_async_context(contextlib.AsyncExitStack())
            await source_workers.enter_async_context(workflows.worker(self.source, self.on_source))
            await for_each(each_of(self.roots), self._start, _AT_ONCE)
            self.say(f"{len(self.ids):,} runs are open on Temporal.")
            flow = asyncio.gather(*(self._send_signals() for _ in range(_AT_ONCE)))
            stack.callback(flow.cancel)
            await eventually(lambda: self.acknowledged_by["temporal"] >= self.runs // 4, _PATIENCE, "some signals")
            if not self.live_workers:
                await source_workers.aclose()
            await self._import_with_kills(stack)
            await eventually(lambda: self.acknowledged_by["perdure"], _PATIENCE, "a signal to reach Perdure")
            self._is_flowing = False
            await flow
            await for_each(each_of(self.roots), self._finish, _AT_ONCE)
            await for_each(each_of(self.ids), self._check_result, _AT_ONCE)
        await self._check_activities()
        await eventually(lambda: self._has_none(self.source, "CloseTime IS NULL"), what="no open run on Temporal")
        by = self.acknowledged_by
        self.say(f"All {len(self.ids):,} runs finished on Perdure with the right results.")
        self.say(
            f"Each signal arrived once: {by['temporal']:,} that Temporal took, {by['perdure']:,} that Perdure did."
        )

    async def _start(self, id):
        kind = id.partition("-")[0]
        wait = self.sleep_seconds
        arguments = {"Sleeper": [wait], "Retrying": [wait], "Relay": [[]], "Parent": [self.policies]}.get(kind, [])
        options = {
            "SecondTry": {"retry_policy": RetryPolicy(initial_interval=timedelta(seconds=0.1))},
            "Delayed": {"start_delay": timedelta(seconds=wait)},
        }.get(kind, {})
        name = "Plain" if kind == "Delayed" else kind
        handle = await self.source.start_workflow(name, args=arguments, id=id, task_queue=QUEUE, **options)
        if kind == "Updated":
            await handle.start_update("hold", id="held", wait_for_stage=WorkflowUpdateStage.ACCEPTED)
        # Waiting here keeps the starts from outrunning the worker, until its tasks time out.
        for each in (id, *(f"{id}/{policy}" for policy in self.policies if kind == "Parent")):
            await self._until_under_way(each)

    async def _until_under_way(self, id):
        if id.startswith(("Retrying", "Awaiting")):
            await eventually(lambda: id in self.on_source.attempted, _PATIENCE, f"an attempt of {id}")
        elif id.startswith(("Plain", "SecondTry", "Parent")):
            await eventually(lambda: (id, "first") in self.on_source.performed, _PATIENCE, f"the first step of {id}")

    async def _send_signals(self):
        """As a caller that tries Temporal first, and Perdure once the run has gone from there."""
        ids = self.ids
        while self._is_flowing:
            id, number = random.choice(ids), next(self._numbers)
            request = SignalWorkflowExecutionRequest(
                workflow_execution={"workflow_id": id},
                signal_name="add",
                request_id=f"signal-{number}",
                input={"payloads": await self.source.data_converter.encode([number])},
            )
            on_source = await _delivers(self.source, request)
            assert on_source or await _delivers(self.target, request), f"Neither engine has {id}."
            self.acknowledged[id].append(number)
            self.acknowledged_by["temporal" if on_source else "perdure"] += 1
            await asyncio.sleep(_AT_ONCE / self.signals_per_second)

    async def _import_with_kills(self, stack):
        source, target = (each.service_client.config.target_host for each in (self.source, self.target))
        command = [*PERDURE, "import", "--from", source, "--address", target, "--yes", "--wait", f"{_PATIENCE}s"]
        command += ["--namespace", self.target.namespace, "--from-namespace", self.source.namespace]
        importing = stack.enter_context(Process(command, self.folder / "import.log"))
        began, total = time.monotonic(), len(self.ids)
        stopped = "ExecutionStatus = 'Terminated'"
        for client, query, share in (
            (self.target, "WorkflowId != ''", 0.3),
            (self.source, stopped, 0.1),
            (self.source, stopped, 0.5),
        ):
            await self._until_counted(importing, client, query, total * share)
            importing.kill()
            staged = (await self.target.count_workflows(STAGED_FILTER)).count
            count = (await self.source.count_workflows(stopped)).count
            self.say(
                f"Killed the import, with about {staged:,} runs staged on Perdure and {count:,} stopped on Temporal."
            )
            importing.start()
        await stack.enter_async_context(workflows.worker(self.target, self.on_target))
        await self.source.get_async_activity_handle(workflow_id=_BLOCKER, run_id=None, activity_id="external").complete(
            "answered"
        )
        await eventually(lambda: not importing.running, _PATIENCE, "the import to end")
        assert importing.wait() == 0, importing.output()
        self.say(f"The import ended {time.monotonic() - began:.0f} s after it first began.")

    async def _until_counted(self, importing, client, query, count):
        async def is_reached():
            assert importing.running, importing.output()
            await asyncio.sleep(0.1)
            return (await client.count_workflows(query)).count >= count

        await eventually(is_reached, _PATIENCE, f"{count} runs with {query}")

    async def _has_none(self, client, query):
        return not (await client.count_workflows(query)).count

    async def _finish(self, id):
        request = SignalWorkflowExecutionRequest(workflow_execution={"workflow_id": id}, signal_name="finish")
        assert await _delivers(self.target, request), f"{id} is not open on Perdure."

    async def _check_result(self, id):
        handle = self.target.get_workflow_handle(id)
        result = await asyncio.wait_for(handle.result(), _PATIENCE)
        assert sorted(result.pop("got")) == sorted(self.acknowledged[id]), f"The signals of {id} differ."
        kind = "Plain" if "/" in id else id.partition("-")[0]
        if kind == "Delayed":
            # Its delay may end on either engine.
            assert result["steps"][1] == "last on perdure"
            return
        expected = {
            "Plain": {"steps": ["first on temporal", "last on perdure"]},
            "Sleeper": {"slept_enough": True},
            "Retrying": {"attempts": [True, "halfway"]},
            "SecondTry": {"attempt": 2},
            "Parent": {"children": ["last on perdure"] * len(self.policies)},
            "Awaiting": {"answer": "answered"},
        }.get(kind, {})
        assert result == expected, f"{id} gave {result}."
        if kind == "Updated":
            assert await handle.get_update_handle("held").result() == "held"

    async def _check_activities(self):
        performed = self.on_source.performed + self.on_target.performed
        for id in self.ids:
            if id.startswith("Busy"):
                assert all(performed[id, f"signal {number}"] for number in self.acknowledged[id])
        repeated = [key for key in self.on_target.performed if key in self.on_source.performed]
        for id, step in repeated:
            history = await self.source.get_workflow_handle(id).fetch_history()
            results = [event.activity_task_completed_event_attributes.result for event in history.events]
            finished = [payload.data.decode() for result in results for payload in result.payloads]
            assert f'"{step} on temporal"' not in finished, f"{id} ran its finished step {step} again."
        assert self.live_workers or not repeated, f"These ran on both engines: {repeated}"
        self.say(
            f"No finished activity ran again, of {len(performed):,}. Attempts cut off by the stop: {len(repeated)}."
        )


async def _delivers(client, request):
    """False if the workflow is not open there. A staged run refuses a signal until it is set going."""
    request.namespace = client.namespace
    ends = time.monotonic() + _PATIENCE
    while True:
        try:
            await client.workflow_service.signal_workflow_execution(request)
            return True
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return False
            if time.monotonic() > ends:
                raise
        await asyncio.sleep(0.2)
