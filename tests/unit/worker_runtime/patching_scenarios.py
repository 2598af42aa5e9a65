"""What `test_patching.py` runs, each in a new process, since a worker's patches cannot be taken out again."""

import asyncio
import contextlib
import copy
import datetime
import functools
import gc
import inspect
import os
import pickle
import random
import sys
import threading
import time
import traceback
import uuid
import warnings
from unittest import mock

PAST = datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC).timestamp()
EARLY_REFERENCES = [functools.partial(time.time), {"now": datetime.datetime.now}, uuid.uuid4]


def in_workflow(function):
    import perdure
    from tests.support.histories import Recorder

    @perdure.workflow
    async def evaluate():
        return function()

    with Recorder(evaluate) as run:
        run.task()
        return run.result


def read_clocks():
    return [int(time.time()), int(datetime.datetime.now().timestamp()), int(time.mktime(time.localtime()))]


def assert_workflows_replay():
    from tests.support.histories import START_TIME

    clock, clocks, new_id = EARLY_REFERENCES
    assert in_workflow(lambda: [*read_clocks(), int(clock()), int(clocks["now"]().timestamp())]) == [START_TIME] * 5
    assert in_workflow(lambda: str(new_id())) == in_workflow(lambda: str(uuid.uuid4()))


def standard_functions():
    return [
        *(time.time, time.monotonic, time.sleep, time.strftime, os.stat, os.urandom, uuid.uuid4),
        *(random.random, random.choice, random.Random.seed, threading.Condition.wait),
        *(datetime.datetime.now, datetime.date.today, datetime.datetime.fromtimestamp, datetime.datetime.astimezone),
        *(asyncio.gather, asyncio.wait_for, asyncio.Semaphore, asyncio.TaskGroup),
    ]


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return repr(error), [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def observe():
    import cloudpickle

    views = [
        *(repr, attributes_of, pickle.dumps, cloudpickle.dumps, lambda each: type(copy.deepcopy(each)).__name__),
        *(inspect.isroutine, inspect.isbuiltin, inspect.isfunction, inspect.iscoroutinefunction),
        *(inspect.signature, inspect.getfullargspec, lambda each: type(each).__module__),
    ]
    random.seed(1)
    seen = {
        (index, repr(each)): attempt(view, each) for index, view in enumerate(views) for each in standard_functions()
    }
    seen["draws"] = random.random(), random.randrange(10**9), random.gauss(), random.gauss()
    seen["errors"] = attempt(os.stat, "/no/such/file"), attempt(time.time, 1), attempt(asyncio.Semaphore, -1)
    seen["autospec"] = attempt(mock.create_autospec(uuid.uuid4), "surplus")[0]
    seen["supports"] = os.stat in os.supports_fd
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        datetime.datetime.utcnow()
    seen["warnings"] = [each.filename for each in caught]
    return seen


def attributes_of(function):
    names = ("__name__", "__qualname__", "__module__", "__doc__", "__self__", "__code__", "__defaults__", "__wrapped__")
    return {name: getattr(function, name, "absent") for name in names}


def unchanged():
    functions, before = standard_functions(), observe()
    assert_workflows_replay()
    after = observe()
    changed = {key: (before[key], after[key]) for key in before if before[key] != after[key]}
    assert not changed, changed
    assert functions == standard_functions()
    assert functions[0] is time.time
    assert pickle.loads(pickle.dumps(EARLY_REFERENCES))[1] == {"now": datetime.datetime.now}


def after_gc_freeze():
    gc.freeze()
    assert_workflows_replay()
    assert gc.get_freeze_count() > 1000


def after_warming_up():
    def work():
        kinds = [type(asyncio.Semaphore()).__module__, type(asyncio.Condition()).__module__]
        return [*kinds, time.time(), datetime.datetime.now().timestamp(), random.randrange(10**9), uuid.uuid4().hex]

    # The interpreter specializes a call that it has made often.
    for _ in range(5000):
        work()
    first = in_workflow(work)
    assert first == in_workflow(work)
    assert first[:2] == ["perdure.replay.asyncio_compat.locks"] * 2
    assert work()[:2] == ["asyncio.locks"] * 2


def freezegun():
    import freezegun

    return freezegun.freeze_time("2001-02-03")


def time_machine():
    import time_machine

    return time_machine.travel(PAST, tick=False)


@contextlib.contextmanager
def mocks():
    with mock.patch("time.time", return_value=PAST), mock.patch("uuid.uuid4"):
        yield


def beside(patcher, first):
    began = time.time()
    if first == "perdure":
        assert_workflows_replay()
    with globals()[patcher]():
        from tests.support.histories import START_TIME

        # time-machine works below Perdure's patches. The others replace the name, so they are called instead.
        assert in_workflow(lambda: time.time() // 1) == (START_TIME if patcher == "time_machine" else PAST)
        assert time.time() == PAST
        if patcher != "mocks":
            assert datetime.datetime.now(datetime.UTC).timestamp() == PAST
    assert_workflows_replay()
    assert all(int(began) <= each < began + 3600 for each in read_clocks())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
