"""Which engine a subcommand connects to."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from perdure import PayloadCodec


class Target(NamedTuple):
    """The connection options. A field is None if its option was not given."""

    namespace: str | None
    address: str | None
    context: str | None
    kubeconfig: Path | None
    request_timeout: float
    codec: "PayloadCodec | None" = None
