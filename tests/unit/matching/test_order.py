from collections import Counter

from tests.unit.matching.harness import WINDOW, numbered, with_harness


@with_harness
async def test_tasks_go_by_priority_and_then_by_age(harness):
    await harness.offer("low", priority_key=5)
    await harness.offer("plain", "plain too")
    await harness.offer("high", priority_key=1)
    assert await harness.take(4) == ["high", "plain", "plain too", "low"]


@with_harness
async def test_a_task_offered_again_with_a_higher_priority_moves_up(harness):
    await harness.offer("first", "second")
    await harness.offer("second", priority_key=1)
    assert await harness.take(3) == ["second", "first", ""]


@with_harness
async def test_fairness_keys_take_turns(harness):
    await harness.offer(*numbered("a", 50), fairness_key="a")
    await harness.offer(*numbered("b", 2), fairness_key="b")
    assert await harness.take(6) == ["a0", "b0", "a1", "b1", "a2", "a3"]


@with_harness
async def test_a_key_gets_turns_in_proportion_to_its_weight(harness):
    await harness.offer(*numbered("a", 100), fairness_key="a")
    await harness.offer(*numbered("b", 100), fairness_key="b", fairness_weight=4)
    assert Counter(name[0] for name in await harness.take(50)) == {"a": 10, "b": 40}


@with_harness
async def test_a_key_saves_up_no_turns_while_it_is_idle(harness):
    await harness.offer(*numbered("a", 50), fairness_key="a")
    await harness.take(20)
    await harness.offer(*numbered("b", 50), fairness_key="b")
    assert Counter(name[0] for name in await harness.take(10)) == {"a": 5, "b": 5}


@with_harness
async def test_priority_comes_before_fairness(harness):
    await harness.offer("low", fairness_key="b", fairness_weight=100)
    await harness.offer("high", "high too", fairness_key="a", priority_key=1)
    assert await harness.take(3) == ["high", "high too", "low"]


@with_harness
async def test_a_backlog_past_the_window_does_not_starve_another_key(harness):
    await harness.offer(*numbered("a", 3 * WINDOW), fairness_key="a")
    await harness.offer("b", fairness_key="b")
    assert "b" in await harness.take(10)


@with_harness
async def test_an_urgent_task_passes_a_backlog_past_the_window(harness):
    await harness.offer(*numbered("plain", 3 * WINDOW))
    await harness.offer("urgent", priority_key=1)
    assert await harness.poll() == "urgent"
