import dataclasses
import enum
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any

import pydantic
import pytest
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.failure.v1 import Failure
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter

import perdure
from perdure.failures import read_failure, write_failure
from perdure.payloads import codec


class Colour(enum.Enum):
    RED = "red"


class Order(pydantic.BaseModel):
    total: Decimal
    placed: datetime
    order_id: uuid.UUID = pydantic.Field(alias="orderId")


@dataclasses.dataclass
class Parcel:
    label: bytes
    orders: list[Order]


ORDER = Order(total=Decimal("19.90"), placed=datetime(2030, 1, 2, 3, 4, 5, 6, UTC), orderId=uuid.UUID(int=7))


def encoded(hint, value):
    payload = Payload()
    codec(hint).encode(value, payload)
    return payload


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (str, "naïve \N{SNOWMAN}"),
        (int, 2**80),
        (float, float("inf")),
        (None, None),
        (int | None, None),
        (bytes, b"\xff\x00"),
        (Decimal, Decimal("0.10")),
        (date, date(2030, 1, 2)),
        (timedelta, timedelta(days=30, microseconds=1)),
        (Colour, Colour.RED),
        (Order, ORDER),
        (Parcel, Parcel(b"\xff\xfe", [ORDER])),
        (dict[int, tuple[str, bytes]], {1: ("a", b"\x80")}),
        (Annotated[int, pydantic.Field(gt=0), []], 1),
        (Any, {"a": [1, None, 2.5]}),
    ],
)
def test_a_value_comes_back_equal_and_of_its_type(hint, value):
    decoded = codec(hint).decode(encoded(hint, value))
    assert (decoded, type(decoded)) == (value, type(value))


@pytest.mark.parametrize(("hint", "value"), [(str, "a"), (type(None), None), (bytes, b"\xff"), (list[int], [1])])
def test_temporals_converter_and_ours_read_each_other(hint, value):
    theirs = DataConverter.default.payload_converter
    assert theirs.from_payloads([encoded(hint, value)], [hint]) == [value]
    assert codec(hint).decode(theirs.to_payloads([value])[0]) == value


def test_temporals_pydantic_converter_reads_a_model():
    assert pydantic_data_converter.payload_converter.from_payloads([encoded(Order, ORDER)], [Order]) == [ORDER]


def test_a_value_of_the_wrong_type_is_refused_with_its_field():
    with pytest.raises(perdure.PayloadError, match=r"not a valid Order: total: .*decimal"):
        encoded(Order, {"total": "much"})


def test_what_has_no_json_form_is_refused_and_never_pickled():
    with pytest.raises(perdure.PayloadError, match="cannot be sent as JSON"):
        encoded(Any, object())
    with pytest.raises(perdure.PayloadError, match="binary/pickle"):
        codec(Any).decode(Payload(metadata={"encoding": b"binary/pickle"}, data=b"cos\nsystem\n."))


def test_arguments_are_counted_and_keywords_become_positions():
    @perdure.activity
    def label(name: str, copies: int = 1, colour: Colour = Colour.RED) -> None: ...

    signature, sent = label.signature, Payloads()
    signature.encode(signature.positional(("a",), {"colour": Colour.RED}), sent)
    assert signature.decode(sent) == ["a", 1, Colour.RED]
    with pytest.raises(perdure.PayloadError, match="label was given 0 arguments, and takes at least 1"):
        signature.decode(Payloads())


def test_a_failure_keeps_its_type_message_cause_details_and_traceback():
    def charge():
        try:
            raise KeyError("card \udcff")
        except KeyError as error:
            raise perdure.ApplicationError("Declined", {"code": 51}, type="CardError", non_retryable=True) from error

    recorded = Failure()
    with pytest.raises(perdure.ApplicationError) as raised:
        charge()
    write_failure(raised.value, recorded)

    error = read_failure(recorded)
    assert (str(error), error.details, error.non_retryable) == ("CardError: Declined", ({"code": 51},), True)
    assert error.cause.type == "KeyError"
    assert "in charge" in error.remote_traceback


def test_a_huge_or_circular_failure_is_bounded():
    error = ValueError("x" * 10_000_000)
    error.__cause__ = error
    recorded = Failure()
    write_failure(error, recorded)
    assert recorded.ByteSize() < 500_000
