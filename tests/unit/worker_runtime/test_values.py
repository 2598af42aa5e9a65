"""A value arrives equal to what was sent, or its sender gets an error that names the field."""

import collections
import dataclasses
import enum
import json
import math
import typing
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import BaseModel, Field, SecretBytes, SecretStr
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.contrib.pydantic import pydantic_data_converter
from typing_extensions import TypedDict

import perdure
from perdure.payloads import Unknown, codec
from tests.support.payments import Payment, Refund


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class WrittenAlias(BaseModel):
    dry_run: bool = Field(False, serialization_alias="dryRun")


class ReadAlias(BaseModel):
    size: Size = Field(Size.SMALL, validation_alias="Size")


class Aliased(BaseModel):
    dry_run: bool = Field(False, alias="dryRun")


class Limit(BaseModel):
    ceiling: float | None
    floor: float = 0


class Ranged(Limit):
    step: int = 1


class Login(BaseModel):
    phrase: SecretStr


class RevealingLogin(Login):
    @pydantic.field_serializer("phrase")
    def reveal(self, phrase):
        return phrase.get_secret_value()


class Excluding(BaseModel):
    note: str = Field("", exclude=True)


class Doubling(BaseModel):
    count: Annotated[int, pydantic.AfterValidator(lambda count: count * 2)]


class Private(BaseModel):
    _seen: int = 0


@dataclasses.dataclass
class Counter:
    count: int = dataclasses.field(default=0, init=False)
    cache: int = dataclasses.field(default=0, init=False, compare=False)


@dataclasses.dataclass(eq=False)
class Tagged:
    tags: Sequence[str] = ()


Item = typing.TypeVar("Item")


@dataclasses.dataclass
class Box(typing.Generic[Item]):
    item: Item


class Point(TypedDict):
    x: int


class Money:
    def __init__(self, cents):
        self.cents = cents


AsCents = Annotated[Money, pydantic.PlainValidator(Money), pydantic.PlainSerializer(lambda money: money.cents)]
AsEuros = Annotated[Money, pydantic.PlainValidator(Money), pydantic.PlainSerializer(lambda money: money.cents / 100)]


def changed(record, **fields):
    for name, value in fields.items():
        setattr(record, name, value)
    return record


def encoded(hint, value):
    payload = Payload()
    codec(hint).encode(value, payload)
    return payload


def circular():
    items = []
    items.append({"again": items})
    return items


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (WrittenAlias, WrittenAlias(dry_run=True), "dry_run would arrive with another value"),
        (list[ReadAlias], [ReadAlias(), ReadAlias(Size=Size.LARGE)], r"\[1\]\.size would arrive with another value"),
        (Payment, Refund(5, "broken"), "it is of type Refund, and would arrive as Payment"),
        (dict[str, Limit], {"a": Ranged(ceiling=1)}, r"\['a'\] is of type Ranged, and would arrive as Limit"),
        (Counter, changed(Counter(), count=3), "count would arrive with another value"),
        (Excluding, Excluding(note="a"), "note would arrive with another value"),
        (Private, changed(Private(), _seen=1), "_seen would arrive with another value"),
        (Doubling, Doubling(count=1), "count would arrive with another value"),
        (dict[Size, int], {Size.LARGE: 9}, "it has the key '2' in JSON, which cannot be read back"),
        (Box[dict[tuple[int, int], str]], Box({(1, 2): "a"}), "item has the key '1,2' in JSON"),
        (dict[int | str, str], {1: "a", "1": "b"}, r"\[1\] "),
        (dict[str | None, int], {None: 1}, r"\[None\] has a key of type NoneType"),
        (bytes | str, "abcd", "it is of type str, and would arrive as bytes"),
        (list[str | bytes], ["a", b"b"], r"\[1\] is of type bytes, and would arrive as str"),
        (float, 2**53 + 1, "it is of type int, and would arrive as float"),
        (list[float], [Decimal("0.1")], r"\[0\] is of type Decimal, and would arrive as float"),
        (int, None, "not a valid int"),
        (int, b"x", "not a valid int"),
        pytest.param(int, 10**5000, "not a valid int", id="long integer"),
        (Annotated[int, Field(gt=0)], 0, "greater than 0"),
        (list[AsEuros], [Money(250)], r"\[0\] would arrive with another value"),
        (Payment, {"cents": 5, "reason": "broken"}, r"\['reason'\] would be left out"),
        (Point, {"x": 1, "y": 2}, r"\['y'\] "),
        (list[int], iter([1, 2]), "it is an iterator"),
        (Any, {"rows": [(1, 2)]}, r"\['rows'\]\[0\] is of type tuple, and would arrive as list"),
        (Any, {1: "a"}, r"\[1\] has a key of type int"),
        (Any, Payment(5), "it is of type Payment, and would arrive as dict"),
        (dict[str, Any], {"at": datetime(2030, 1, 1, tzinfo=UTC)}, r"\['at'\] is of type datetime"),
        (Any, {"rows": [1, object()]}, r"\['rows'\]\[1\] is of type object"),
        (list[str], ["a", "\udcff"], r"\[1\] is of type str: .*surrogates"),
        (Any, circular(), r"\[0\]\['again'\] contains itself"),
        (Unknown, {"a": [WrittenAlias(dry_run=True)]}, r"\['a'\]\[0\]\.dry_run would arrive with another value"),
        (Unknown, [{1: "a", "1": "b"}], r"\[0\] has two keys that are the same in JSON"),
    ],
)
def test_a_value_that_would_change_is_refused_with_its_field(hint, value, message):
    with pytest.raises(perdure.PayloadError, match=message):
        encoded(hint, value)


@pytest.mark.parametrize(
    ("hint", "value", "field"),
    [
        (Login, Login(phrase="made-up-words"), "phrase"),
        (RevealingLogin, RevealingLogin(phrase="made-up-words"), "phrase"),
        (Login, {"phrase": "made-up-words"}, "phrase"),
        (list[SecretBytes], [SecretBytes(b"made-up-words")], r"\[0\]"),
        (pydantic.Secret[int], pydantic.Secret[int](7), "it"),
        (Any, {"key": SecretStr("made-up-words")}, r"\['key'\]"),
        (Unknown, [Login(phrase="made-up-words")], r"\[0\]\.phrase"),
        (Unknown, Box(SecretStr("made-up-words")), "item"),
    ],
)
def test_a_secret_is_refused_and_never_quoted(hint, value, field):
    with pytest.raises(perdure.PayloadError, match=f"{field} is a secret") as raised:
        encoded(hint, value)
    assert "made-up-words" not in str(raised.value)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Aliased, Aliased(dryRun=True)),
        (Limit, Limit(ceiling=math.inf, floor=-math.inf)),
        (dict[str, list[Limit]], {"a": [Limit(ceiling=None), Limit(ceiling=-math.inf)]}),
        (Refund | Payment, Refund(5, "broken")),
        (Counter, changed(Counter(), cache=3)),
        (str | bytes, "abcd"),
        (str | bytes, b"abcd"),
        (pydantic.Base64Bytes, b"abcd"),
        (float, 3),
        (collections.deque[Payment], collections.deque([Payment(1)])),
        (Box[Payment], Box(Payment(1))),
        (Any, collections.OrderedDict(a=[1.5, None])),
    ],
)
def test_a_value_arrives_equal(hint, value):
    assert codec(hint).decode(encoded(hint, value)) == value


def test_values_that_equality_cannot_compare_arrive():
    def sent(hint, value):
        return codec(hint).decode(encoded(hint, value))

    repeated_hour = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    assert sent(datetime, repeated_hour).timestamp() == repeated_hour.timestamp()
    assert math.isnan(sent(Limit, Limit(ceiling=math.nan)).ceiling)
    assert math.isnan(sent(Any, [math.nan])[0])
    assert sent(AsCents, Money(250)).cents == 250


def test_a_hint_may_ask_for_another_type_than_was_given():
    def sent(hint, value):
        return codec(hint).decode(encoded(hint, value))

    assert sent(Aliased, {"dryRun": True}) == Aliased(dryRun=True)
    assert sent(list[Decimal], ("1.5",)) == [Decimal("1.5")]
    assert sent(Tagged, Tagged(("a",))).tags == ["a"]
    assert list(sent(Iterable[int], [1, 2])) == [1, 2]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (list[Limit], [Limit(ceiling=math.inf)]),
        (dict[int, tuple[datetime, Size]], {1: (datetime(2030, 1, 1, tzinfo=UTC), Size.LARGE)}),
        (Box[Payment], Box(Payment(1))),
    ],
)
def test_a_value_sent_by_name_arrives_at_a_receiver_with_hints(hint, value):
    assert codec(hint).decode(encoded(Unknown, value)) == value


def test_infinity_in_a_model_is_valid_json_that_temporals_converter_reads():
    limit = Limit(ceiling=math.inf)
    payload = encoded(Limit, limit)
    assert json.loads(payload.data, parse_constant=pytest.fail) == {"ceiling": "Infinity", "floor": 0}
    assert pydantic_data_converter.payload_converter.from_payloads([payload], [Limit]) == [limit]


def test_the_error_names_the_argument_and_a_default_is_not_sent():
    @perdure.activity
    def refund(order: str, payment: Payment, tags=()) -> None: ...

    signature, sent = refund.signature, Payloads()
    signature.encode(signature.positional(("a",), {"payment": Payment(5)}), sent)
    assert signature.decode(sent) == ["a", Payment(5)]
    with pytest.raises(perdure.PayloadError, match="The argument `payment` of refund cannot be sent"):
        signature.encode(("a", Refund(5, "broken")), Payloads())
