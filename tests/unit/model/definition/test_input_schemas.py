import socket

import pydantic
import pytest
import yaml

from perdure_model.definition.input_schema import BadInput, checked_input, schema_problems
from perdure_model.definition.revision import Revision

DRAFT_7 = "$schema: 'http://json-schema.org/draft-07/schema#'"
TREE = "{$schema: 'https://json-schema.org/draft/2020-12/schema', properties: {next: {$ref: '#'}, n: {type: integer}}}"


def checked(text, value):
    schema = yaml.safe_load(text) if isinstance(text, str) else text
    assert schema_problems(schema, "") == []
    return checked_input(schema, value)


def nested(depth, key="next"):
    return {key: nested(depth - 1, key)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "message"),
    [
        (TREE, nested(60), {"next": {"next": {"n": "a"}}}, r"input.next.next.n: 'a' is not of type"),
        ("{items: {$ref: '#/$defs/a~1b'}, $defs: {a/b: {minimum: 1}}}", [1], [0], r"input\[0\]: 0 is less"),
        ("{$ref: '#a', $defs: {x: {$anchor: a, type: string}}}", "a", 1, "not of type"),
        ("{$id: 'https://example.com/a', $ref: b, $defs: {x: {$id: b, type: string}}}", "a", 1, "not of type"),
        (
            f"{{{DRAFT_7}, items: [{{$ref: '#/definitions/a'}}], definitions: {{a: {{const: 1}}}}}}",
            [1, 2],
            [2],
            "1 was",
        ),
        ("{uniqueItems: true}", [1, True, "1", [1], [True], {"a": 1}], [0, 1, 1.0], "items 1 and 2 are the same"),
        ("{uniqueItems: true}", [{"a": 1}, {"a": 2}], [{"a": 1, "b": []}, {"b": [], "a": 1}], "the same"),
        ("{multipleOf: 0.01}", 19.99, 19.995, "not a multiple"),
        ("{dependentRequired: {card: [address]}}", {}, {"card": 1}, "'address' is a dependency"),
        ("{if: {const: 1}, then: false}", 2, 1, "does not allow"),
        ("{patternProperties: {'^s_': {type: string}}, additionalProperties: false}", {"s_a": ""}, {"a": ""}, "known"),
        ("{patternProperties: {'^(a+)+$': false}}", {"a" * 100 + "!": 1}, {"aa": 1}, "does not allow"),
        ("{anyOf: [{properties: {a: {const: 1}}}, {}], unevaluatedProperties: false}", {"a": 1}, {"a": 2}, "known"),
        ("{allOf: [{prefixItems: [{}]}], unevaluatedItems: false}", [1], [1, 2], r"does not allow 2"),
        (r"{pattern: '^\d\u00e9$'}", "1é", "\N{ARABIC-INDIC DIGIT ONE}é", "does not match"),
        ("{items: {type: string}, additionalItems: false, x-order: 1, $comment: a}", ["a"], [1], "not of type"),
    ],
)
def test_a_keyword_takes_one_value_and_refuses_another(schema, good, bad, message):
    assert checked(schema, good) == good
    with pytest.raises(BadInput, match=message):
        checked(schema, bad)


def test_defaults_apply_through_references_and_may_be_null():
    class Line(pydantic.BaseModel):
        count: int = 1
        note: str | None = None

    class Order(pydantic.BaseModel):
        lines: list[Line] = []
        parent: "Order | None" = None

    schema = Order.model_json_schema()
    assert checked(schema, None) == {"lines": [], "parent": None}
    assert checked(schema, {"lines": [{}]}) == {"lines": [{"count": 1, "note": None}], "parent": None}
    assert checked("{properties: {a: {$ref: '#/$defs/a'}}, $defs: {a: {default: 2}}}", {}) == {"a": 2}


@pytest.mark.parametrize(
    ("schema", "path", "message"),
    [
        ("{$ref: '#'}", ".$ref", "leads back to itself"),
        (
            "{$defs: {a: {anyOf: [{$ref: '#/$defs/b'}]}, b: {not: {$ref: '#/$defs/a'}}}}",
            ".$defs.a.anyOf[0].$ref",
            "back",
        ),
        ("{items: {$ref: '#/$defs/absent'}}", ".items.$ref", "not a part of this schema"),
        ("{$ref: '#/default', default: {pattern: 1}}", ".$ref", "not a part of this schema"),
        ("{$ref: '#/required/a', required: [a]}", ".$ref", "not a part of this schema"),
        ("{$ref: 'https://json-schema.org/draft/2020-12/schema'}", ".$ref", "nothing is fetched"),
        ("{$schema: 'https://example.com/mine'}", ".$schema", "must name draft"),
        (f"{{items: {{{DRAFT_7}}}}}", ".items.$schema", "same draft"),
        (f"{{{DRAFT_7}, prefixItems: []}}", ".prefixItems", "not a supported keyword"),
        ("{prefixItems: [{}], additionalItems: false}", ".additionalItems", "not a supported keyword"),
        ("{$defs: {a: {uniqueitems: true}}}", ".$defs.a.uniqueitems", "not a supported keyword"),
        ("{$dynamicRef: '#a'}", ".$dynamicRef", "not a supported keyword"),
        ("{patternProperties: {'(': {}}}", ".patternProperties", "not a regular expression"),
        ("{dependentRequired: {a: [{}]}}", ".dependentRequired", "list of strings"),
    ],
)
def test_a_fault_in_the_schema_is_reported(schema, path, message):
    [problem] = schema_problems(yaml.safe_load(schema), "")
    assert problem.path == path
    assert message in problem.message


def test_a_remote_reference_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        [problem] = schema_problems({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"}, "")
        assert "nothing is fetched" in problem.message
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_many_objects_can_be_checked_for_uniqueness():
    items = [{"id": number} for number in range(30_000)]
    assert checked("{uniqueItems: true}", items) == items


def chain(length, link):
    parts = {str(number): link({"$ref": f"#/$defs/{number + 1}"}) for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": parts | {str(length): {}}}


@pytest.mark.parametrize(
    ("schema", "value", "message"),
    [
        (chain(40, lambda ref: {"allOf": [ref, ref]}), 1, "too much work"),
        (chain(40, lambda ref: {"properties": {name: ref | {"default": {}} for name in "ab"}}), {}, "too much work"),
        (chain(400, lambda ref: {"not": ref}), 1, "nested more than 130"),
        ("{properties: {next: {$ref: '#', default: {}}}}", {}, "nested more than 64"),
        # The meter still runs below a reference to a schema that has `$schema`.
        (yaml.safe_load(TREE) | {"items": {"enum": list(range(5000))}}, {"next": [0] * 5000}, "too much work"),
    ],
    ids=["doubling", "doubling defaults", "long chain", "endless defaults", "below $schema"],
)
def test_a_costly_check_is_stopped(schema, value, message):
    with pytest.raises(BadInput, match=message):
        checked(schema, value)


def test_revision_1_keeps_its_dialect_of_patterns():
    schema = {"pattern": r"^\w\p{Letter}$"}
    assert schema_problems(schema, "", Revision.V1) == []
    assert checked_input(schema, "éé", Revision.V1) == "éé"
