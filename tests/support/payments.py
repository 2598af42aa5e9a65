"""A class and a subclass with one more field, which a hint of the class would lose."""

import dataclasses


@dataclasses.dataclass
class Payment:
    cents: int


@dataclasses.dataclass
class Refund(Payment):
    reason: str
