from collections import Counter

from perdure_matching.partition import WINDOW
from tests.unit.matching.bench import numbered, on_bench


@on_bench
async def test_tasks_go_by_priority_and_then_by_age(bench):
    await bench.offer("low", priority_key=5)
    await bench.offer("plain", "plain too")
    await bench.offer("high", priority_key=1)
    assert await bench.take(4) == ["high", "plain", "plain too", "low"]


@on_bench
async def test_a_task_offered_again_with_a_higher_priority_moves_up(bench):
    await bench.offer("first", "second")
    await bench.offer("second", priority_key=1)
    assert await bench.take(3) == ["second", "first", ""]


@on_bench
async def test_fairness_keys_take_turns(bench):
    await bench.offer(*numbered("a", 50), fairness_key="a")
    await bench.offer(*numbered("b", 2), fairness_key="b")
    assert await bench.take(6) == ["a0", "b0", "a1", "b1", "a2", "a3"]


@on_bench
async def test_a_key_gets_turns_in_proportion_to_its_weight(bench):
    await bench.offer(*numbered("a", 100), fairness_key="a")
    await bench.offer(*numbered("b", 100), fairness_key="b", fairness_weight=4)
    assert Counter(name[0] for name in await bench.take(50)) == {"a": 10, "b": 40}


@on_bench
async def test_a_key_saves_up_no_turns_while_it_is_idle(bench):
    await bench.offer(*numbered("a", 50), fairness_key="a")
    await bench.take(20)
    await bench.offer(*numbered("b", 50), fairness_key="b")
    assert Counter(name[0] for name in await bench.take(10)) == {"a": 5, "b": 5}


@on_bench
async def test_priority_comes_before_fairness(bench):
    await bench.offer("low", fairness_key="b", fairness_weight=100)
    await bench.offer("high", "high too", fairness_key="a", priority_key=1)
    assert await bench.take(3) == ["high", "high too", "low"]


@on_bench
async def test_a_backlog_past_the_window_does_not_starve_another_key(bench):
    await bench.offer(*numbered("a", 3 * WINDOW), fairness_key="a")
    await bench.offer("b", fairness_key="b")
    assert "b" in await bench.take(10)


@on_bench
async def test_an_urgent_task_passes_a_backlog_past_the_window(bench):
    await bench.offer(*numbered("plain", 3 * WINDOW))
    await bench.offer("urgent", priority_key=1)
    assert await bench.poll() == "urgent"
