"""Which engine a subcommand connects to."""

from pathlib import Path
from typing import NamedTuple


class Target(NamedTuple):
    """The connection options. A field is None if its option was not given."""

    namespace: str | None
    address: str | None
    context: str | None
    kubeconfig: Path | None
    request_timeout: float
