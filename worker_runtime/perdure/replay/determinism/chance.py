"""Random numbers and UUIDs, drawn from a generator that each run seeds with its id."""

import os
import random
import uuid
from typing import Any

from perdure.replay.determinism.bodies import acting, divert, recorded, refused
from perdure.replay.determinism.diverting import Diverted, Function
from perdure.replay.loop import USE_AN_ACTIVITY
from perdure.replay.run import Run


class _SharedRandom(random.Random):
    """Becomes the class of the generator behind `random.choice` and the rest."""

    def random(self) -> float:
        return run.random.random() if (run := acting()) else super().random()

    def getrandbits(self, k: int, /) -> int:
        return run.random.getrandbits(k) if (run := acting()) else super().getrandbits(k)

    # `gauss` makes values in pairs, and keeps the second here.
    @property
    def gauss_next(self) -> Any:
        return vars(run.random if (run := acting()) else self)["gauss_next"]

    @gauss_next.setter
    def gauss_next(self, value: Any) -> None:
        vars(run.random if (run := acting()) else self)["gauss_next"] = value


def divert_chance() -> list[Diverted]:
    shared: Any = vars(random)["_inst"]
    shared.__class__ = _SharedRandom

    def seed(run: Run, outside: Function, generator: random.Random, a: Any = None, version: int = 2) -> None:
        outside(
            run.random if generator is shared else generator, run.random.getrandbits(128) if a is None else a, version
        )

    divert(random.Random.seed, recorded(seed))
    divert(uuid.uuid4, recorded(lambda run, _: uuid.UUID(int=run.random.getrandbits(128), version=4)))
    divert(uuid.uuid1, refused("call uuid1", "Use uuid.uuid4(), which replays."))
    secret = refused(
        "ask for secure random bytes", f"`random` and `uuid4` replay, but are not secret. {USE_AN_ACTIVITY}"
    )
    return [
        Diverted(random, "random", lambda _: shared.random()),
        Diverted(random, "getrandbits", lambda _, k: shared.getrandbits(k)),
        Diverted(random, "_urandom", secret),
        Diverted(os, "urandom", secret),
    ]
