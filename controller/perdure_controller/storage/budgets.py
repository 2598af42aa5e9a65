"""The bytes that the installation's operator lets each namespace keep in the store."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import ByteSize, TypeAdapter

from perdure_protocol.limits import MIB


class Budget(NamedTuple):
    """A number of bytes, or a fraction of the store's capacity."""

    size: int = 0
    fraction: float = 0

    def bytes_of(self, capacity: int) -> float:
        return self.size + self.fraction * capacity


@dataclass(frozen=True)
class Budgets:
    named: Mapping[str, Budget] = field(default_factory=dict)
    # For every other namespace. None leaves them a share of the room that is left.
    others: Budget | None = None

    @classmethod
    def parse(cls, entries: Iterable[str]) -> "Budgets":
        """Each entry is NAMESPACE=SIZE, or SIZE for the namespaces that are not named. Raises ValueError."""
        budgets: dict[str, Budget] = {}
        for entry in entries:
            namespace, equals, size = entry.rpartition("=")
            if equals and not namespace:
                raise ValueError(f"{entry!r} names no namespace before the =.")
            if namespace in budgets:
                raise ValueError(f"{entry!r} is the second budget for {namespace or 'all other namespaces'}.")
            budgets[namespace] = _parse_budget(size)
        others = budgets.pop("", None)
        return cls(budgets, others)

    def of(self, namespace: str) -> Budget | None:
        return self.named.get(namespace, self.others)


def _parse_budget(text: str) -> Budget:
    try:
        if text.endswith("%"):
            budget = Budget(fraction=float(text[:-1]) / 100)
        else:
            # Kubernetes writes Mi where pydantic wants MiB.
            budget = Budget(size=TypeAdapter(ByteSize).validate_python(text + "B" if text.endswith("i") else text))
    except ValueError:
        raise ValueError(f"{text!r} is not a size such as 500Mi or 2Gi, nor a share such as 25%.") from None
    if not (budget.size >= MIB or 0 < budget.fraction <= 1):
        raise ValueError(f"{text!r} is out of range: a budget is at least 1Mi, or a share of at most 100%.")
    return budget
