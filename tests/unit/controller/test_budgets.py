"""The budgets that an operator types, and the arithmetic of the forecast."""

import pytest

from perdure_controller.queues.forecast import Group, time_to_fill
from perdure_controller.storage.budgets import Budgets
from perdure_protocol.limits import MIB
from perdure_protocol.util.units import SECOND
from perdure_server.settings import BadSettings, Settings

DAY = 86_400 * SECOND


def test_a_budget_is_a_size_or_a_share_for_one_namespace_or_the_rest():
    budgets = Budgets.parse(["shop=1.5Gi", "a=b=500MB", "reports=25%", "2097152"])
    sizes = [budgets.of(name).bytes_of(1000) for name in ("shop", "a=b", "reports", "other")]
    assert sizes == [1536 * MIB, 500_000_000, 250, 2 * MIB]
    assert Budgets.parse(["shop=1Gi"]).of("other") is None


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["shop"], "not a size"),
        (["shop="], "not a size"),
        (["shop=-1Gi"], "not a size"),
        (["=1Gi"], "names no namespace"),
        (["shop=500"], "at least 1Mi"),
        (["101%"], "at most 100%"),
        (["nan%"], "at most 100%"),
        (["shop=1Gi", "shop=2Gi"], "second budget for shop"),
    ],
)
def test_a_bad_budget_is_refused_with_its_cause(entries, cause):
    with pytest.raises(BadSettings, match=f"--namespace-budget: .*{cause}"):
        Settings(namespace_budgets=tuple(entries))


@pytest.mark.parametrize(
    ("age", "daily", "room", "days"),
    [
        # 100 a day so far, kept for a week.
        (1, 100, 300, 3),
        (6, 100, 50, 0.5),
        (6, 100, 150, None),
        (7, 100, 1, None),
        (7, 300, 400, 2),
        (7, 0, 0, None),
    ],
)
def test_the_forecast_sets_new_runs_against_those_that_expire(age, daily, room, days):
    ahead = time_to_fill([Group("shop", 100 * age, age * DAY, daily / DAY, 7 * DAY)], room)
    assert ahead is None if days is None else ahead / DAY == pytest.approx(days, rel=0.06)
