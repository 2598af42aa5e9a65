"""Wrong requests for every call in Frontend's table."""

import pytest

from perdure_protocol import protos
from tests.simulation.careless import CarelessClient
from tests.simulation.run import simulate


@pytest.mark.parametrize("seed", range(8))
def test_each_is_accepted_or_clearly_refused_and_harms_nothing(seed):
    outcome = simulate(seed, director=CarelessClient)
    replay = f"python -m tests.simulation --bad-input --seeds {seed} --trace"
    assert not outcome.violation, f"To replay it: {replay}\n{outcome.violation}"
    # Else the requests would be too wrong to get far, or not wrong at all.
    assert sum(kind.endswith("accepted") for kind in outcome.tally) >= 20
    assert sum(kind.endswith("refused") for kind in outcome.tally) >= 20


def test_a_missing_check_is_caught(monkeypatch):
    monkeypatch.setattr(protos, "DecodeError", LookupError)
    assert any("DecodeError" in (simulate(seed, director=CarelessClient).violation or "") for seed in range(40))
