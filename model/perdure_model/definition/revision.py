"""Revisions of the definition language.

Open runs replay through the interpreter, so a change to what a definition means, to what its checks refuse, or to the
commands that it gives applies only from a new revision on. A run keeps the revision that it started with, and passes
it to its children and to the runs that continue it.
"""

from enum import IntEnum


class Revision(IntEnum):
    # Perdure 0.1.
    V1 = 1
    V2 = 2
    # A busy run publishes its summary with a step's commands, before the timer for that fires.
    V3 = 3


LATEST_REVISION = Revision.V3
