"""Random numbers and UUIDs, drawn from a generator that each run seeds with its id."""

import posix
import random
import uuid
from typing import Any

from perdure.replay.determinism.patching import Function, Patches
from perdure.replay.determinism.wrappers import deterministic, refused
from perdure.replay.instance import WorkflowInstance
from perdure.replay.loop import USE_AN_ACTIVITY

# The generator behind `random.choice` and the rest.
_SHARED: random.Random = vars(random)["_inst"]


def _seed(run: WorkflowInstance, original: Function, generator: random.Random, a: Any = None, version: int = 2) -> None:
    original(
        run.random if generator is _SHARED else generator, run.random.getrandbits(128) if a is None else a, version
    )


def _gauss(run: WorkflowInstance, original: Function, generator: random.Random, *args: Any, **kwargs: Any) -> Any:
    """`gauss` makes values in pairs, and caches the second in the generator."""
    return original(run.random if generator is _SHARED else generator, *args, **kwargs)


PATCHES: Patches = {
    (_SHARED, "random"): deterministic(lambda run, _: run.random.random()),
    (_SHARED, "getrandbits"): deterministic(lambda run, _, k: run.random.getrandbits(k)),
    (random.Random, "seed"): deterministic(_seed),
    (random.Random, "gauss"): deterministic(_gauss),
    (uuid, "uuid4"): deterministic(lambda run, _: uuid.UUID(int=run.random.getrandbits(128), version=4)),
    (uuid, "uuid1"): refused("call uuid1", "Use uuid.uuid4(), which replays."),
    (posix, "urandom"): refused(
        "ask for secure random bytes", f"`random` and `uuid4` replay, but are not secret. {USE_AN_ACTIVITY}"
    ),
}


def pin_shared_methods() -> None:
    """The generator's other methods draw through these two. Each lookup would bind a new one, which is not patched."""
    vars(_SHARED).update(random=_SHARED.random, getrandbits=_SHARED.getrandbits)
