"""Machines that share one virtual clock. Each is an event loop, which can be frozen or killed between any two steps."""

import asyncio
import hashlib
import heapq
import itertools
import random
import traceback
from collections import Counter, deque

import pytest

# Work takes some time, so that a loop which never waits still lets timers fire.
_TURN_SECONDS = 0.00001
_MAX_TURNS = 3_000_000


class Simulator:
    def __init__(self, seed, show=None):
        self.random = random.Random(seed)
        self.now = 0.0
        # What went wrong. The first entry ends the simulation.
        self.violations = []
        # A test's timeout is raised inside whichever task is running. It is kept here, so that `run` can raise it.
        self.test_timeout = None
        # Of faults and the like, by kind.
        self.counters = Counter()
        self.trace = hashlib.sha256()
        self.machines = []
        self.runnable = deque()
        self._show = show
        self._events = []
        self._order = itertools.count()

    def note(self, *words):
        line = f"{self.now:11.6f} {' '.join(map(str, words))}"
        self.trace.update(line.encode())
        if self._show:
            self._show(line)

    def fault(self, kind, *words):
        self.counters[kind] += 1
        self.note("FAULT", kind, *words)

    def chance(self, probability):
        return self.random.random() < probability

    def after(self, seconds, callback, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), callback, args))

    def every(self, seconds, callback):
        callback()
        self.after(seconds, self.every, seconds, callback)

    def spawn(self, machine, work):
        """A task whose failure is a violation."""

        def report(task):
            if not task.cancelled() and task.exception():
                self.violations.append("".join(traceback.format_exception(task.exception())))

        task = machine.create_task(work)
        task.add_done_callback(report)
        return task

    def run(self, until):
        events, runnable = self._events, self.runnable
        for _ in range(_MAX_TURNS):
            if self.test_timeout:
                raise self.test_timeout
            if self.violations or (until.done() and not runnable):
                return
            if not runnable:
                self.now = max(self.now, events[0][0])
            while events and events[0][0] <= self.now:
                _, _, callback, args = heapq.heappop(events)
                callback(*args)
            if runnable:
                self.now += _TURN_SECONDS
                runnable.popleft().take_turn()
        self.violations.append("Something is spinning")

    def end(self):
        """Unwinds every task. Nothing that they do now is delivered."""
        self._show = None
        for machine in self.machines:
            machine.unwind()


class Machine(asyncio.AbstractEventLoop):
    def __init__(self, simulator, name):
        self.name = name
        self.dead = False
        self.frozen = False
        self._simulator = simulator
        self._ready = deque()
        self._queued = False
        self._tasks = {}
        self._steps_left = 0
        self._interruption = None
        simulator.machines.append(self)

    def __str__(self):
        return self.name

    @property
    def running(self):
        return not (self.dead or self.frozen)

    def interrupt_after(self, steps, interruption):
        """Calls back in the midst of the machine's work, rather than at a moment when it is idle."""
        self._steps_left, self._interruption = steps, interruption

    def thaw(self):
        self.frozen = False
        self._queue()

    def take_turn(self):
        self._queued = False
        ready = self._ready
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(ready)):
                if self.dead or self.frozen:
                    return
                if not (handle := ready.popleft()).cancelled():
                    handle._run()
                    self._steps_left -= 1
                    if self._steps_left == 0:
                        self._interruption()
        finally:
            asyncio._set_running_loop(None)

    def unwind(self):
        self.dead = self.frozen = False
        self._steps_left = 0
        for _ in range(1000):
            if not self._tasks and not self._ready:
                return
            for task in self._tasks:
                task.cancel()
            self.take_turn()

    def time(self):
        return self._simulator.now

    def call_soon(self, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append(handle)
        self._queue()
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._simulator.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self._simulator.after(when - self._simulator.now, self._fire_timer, handle)
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = asyncio.Task(coroutine, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._task_done)
        return task

    async def run_in_executor(self, executor, function, *args):
        """Runs it on the spot, since a thread would make the order of events depend on more than the seed."""
        return function(*args)

    def call_exception_handler(self, context):
        self._simulator.violations.append(f"On {self}: {context['message']}: {context.get('exception')!r}")

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        pass

    def _task_done(self, task):
        del self._tasks[task]
        # `exception()` would count as retrieving it, and hide an error that no one awaits.
        if isinstance(task._exception, pytest.fail.Exception):
            self._simulator.test_timeout = task._exception

    def _fire_timer(self, handle):
        if not handle.cancelled():
            self._ready.append(handle)
            self._queue()

    def _queue(self):
        if not self._queued:
            self._queued = True
            self._simulator.runnable.append(self)
