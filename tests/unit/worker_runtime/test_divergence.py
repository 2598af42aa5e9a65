import asyncio

import pytest

import perdure
from tests.support.histories import Recorder

reserve, charge, audit = (perdure.activity_named(name) for name in ("reserve", "charge", "audit"))
as_order = perdure.workflow(name="order")


@as_order
async def original():
    await reserve()
    await charge()


@as_order
async def with_patch():
    await reserve()
    if perdure.patched("audit"):
        await audit()
    await charge()


def history_of(workflow):
    with Recorder(workflow) as run:
        run.task()
        while not run.closing:
            run.complete(next(iter(run.activities))).task()
        return run.history


@as_order
async def swapped():
    await reserve()
    await asyncio.gather(audit("swapped"))


@as_order
async def longer():
    await reserve()
    await asyncio.gather(charge(), asyncio.sleep(5))


@as_order
async def waiting():
    await reserve()
    await perdure.Signal("go").receive()


@as_order
async def shorter():
    await reserve()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (
            swapped,
            r'event 11.*has "run the activity charge".*tried to "run the activity audit" at .*audit\("swapped"\)',
        ),
        (longer, r'event 12.*has no further command.*tried to "start a timer" at .*asyncio.sleep\(5\)'),
        (waiting, r'event 11.*has "run the activity charge".*asked for nothing more, and waits at .*receive\(\)'),
        (shorter, r'event 11.*has "run the activity charge".*tried to "complete the run" at .*test_divergence.py'),
    ],
)
def test_a_divergence_names_the_event_both_commands_and_the_line(changed, message):
    with pytest.raises(perdure.NondeterminismError, match=message):
        perdure.check_replay(history_of(original), [changed])


def test_arguments_and_options_may_change():
    @as_order
    async def tuned():
        await reserve.options(timeout=5, task_queue="other")("more")
        await charge()

    perdure.check_replay(history_of(original), [tuned])


def test_a_patch_replays_old_and_new_runs_and_can_be_removed_once_the_old_have_closed():
    @as_order
    async def settled():
        await reserve()
        await audit()
        await charge()

    old, new = history_of(original), history_of(with_patch)
    assert len(new.events) > len(old.events)
    perdure.check_replay(old, [with_patch])
    perdure.check_replay(new, [with_patch])
    perdure.check_replay(new, [settled])
    with pytest.raises(perdure.NondeterminismError):
        perdure.check_replay(old, [settled])


def raising(error, **options):
    @perdure.workflow(**options)
    async def fail():
        raise error

    return Recorder(fail)


@pytest.mark.parametrize(
    "error", [perdure.ApplicationError("No"), TimeoutError(), ExceptionGroup("", [perdure.ApplicationError("No")])]
)
def test_a_failure_ends_the_run(error):
    with raising(error) as run:
        assert run.task() == ["failed"]


@pytest.mark.parametrize(
    ("error", "stall"),
    [
        (KeyError("total"), KeyError),
        (ExceptionGroup("", [perdure.ApplicationError("No"), KeyError("total")]), KeyError),
        (asyncio.CancelledError(), perdure.Stalled),
        (SystemExit(1), perdure.Stalled),
    ],
)
def test_a_bug_stalls_the_run(error, stall):
    with raising(error) as run, pytest.raises(stall):
        run.task()


def test_a_workflow_can_name_more_exceptions_that_end_it():
    with raising(KeyError("total"), fails_on=[LookupError]) as run:
        assert run.task() == ["failed"]
