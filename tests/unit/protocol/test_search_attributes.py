import pytest
from temporalio.api.common.v1 import Payload, SearchAttributes

from perdure_protocol import search_attributes as sa
from perdure_protocol.errors import InvalidArgument

REGISTERED = {name: kind for kind, name in sa.TYPE_NAMES.items()}


def attributes(**data):
    fields = {name: Payload(metadata={"encoding": b"json/plain"}, data=text.encode()) for name, text in data.items()}
    return SearchAttributes(indexed_fields=fields)


@pytest.mark.parametrize(
    ("name", "data", "values"),
    [
        ("Keyword", '"a"', ["a"]),
        ("Keyword", '["a"]', ["a"]),
        ("KeywordList", '["a", "b"]', ["a", "b"]),
        ("Int", "-9223372036854775808", [-(2**63)]),
        ("Double", "2", [2]),
        ("Double", "2.5e3", [2500]),
        ("Bool", "false", [False]),
        ("Datetime", '"1970-01-01T01:00:01.000002999+01:00"', [1_000_002]),
        ("Text", "null", []),
        ("KeywordList", "[ ]", []),
    ],
)
def test_a_value_gets_its_registered_type(name, data, values):
    given = attributes(**{name: data})
    given.indexed_fields[name].metadata["type"] = b"Wrong"
    sa.validate_and_type(given, REGISTERED)
    payload = given.indexed_fields[name]
    assert payload.metadata["type"] == name.encode()
    assert sa.values_of(payload, REGISTERED[name]) == values
    assert sa.is_removal(payload) == (not values)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("Unknown", '"a"', "Unknown is not defined"),
        ("WorkflowId", '"a"', "cannot be set"),
        ("Keyword", "1", "Keyword of type Keyword"),
        ("Keyword", '["a", "b"]', "one value"),
        ("Keyword", r'"\ud800"', "surrogate"),
        ("Keyword", '"' + "x" * 3000 + '"', "2048 bytes"),
        ("KeywordList", '"a"', "a list"),
        ("KeywordList", '["a", null]', "null"),
        ("KeywordList", "[" * 2000, "invalid value"),
        ("Int", "true", "true"),
        ("Int", "1.5", "1.5"),
        ("Int", "9223372036854775808", "9223372036854775808"),
        ("Double", "NaN", "NaN"),
        ("Bool", "1", "Bool"),
        ("Datetime", '"yesterday"', "yesterday"),
        ("Text", "{", "invalid value"),
    ],
)
def test_a_bad_attribute_is_refused_with_its_cause(name, data, cause):
    with pytest.raises(InvalidArgument, match=cause):
        sa.validate_and_type(attributes(**{name: data}), REGISTERED)


def test_predefined_attributes_need_no_registration():
    given = attributes(TemporalChangeVersion='["patch-1"]', PerdureLabels='["team=' + "x" * 3000 + '"]')
    sa.validate_and_type(given, {})
    assert {payload.metadata["type"] for payload in given.indexed_fields.values()} == {b"KeywordList"}


def test_an_encrypted_value_is_refused():
    given = attributes(Keyword='"a"')
    given.indexed_fields["Keyword"].metadata["encoding"] = b"binary/encrypted"
    with pytest.raises(InvalidArgument, match="json/plain"):
        sa.validate_and_type(given, REGISTERED)
