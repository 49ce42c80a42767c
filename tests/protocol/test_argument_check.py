import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker.protocol.argument_check import ArgumentCheck

VALUES = st.recursive(
    st.sampled_from([None, True, 0, 3, "", "a", "bb"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)
LEAVES = [{"type": "string"}, {"minimum": 1}, {"pattern": "^a"}, {"required": ["a"]}, {"const": 0}, False, {}]
ONE = ["not", "items", "additionalProperties", "if", "then", "unevaluatedProperties"]
SCHEMAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(ONE, inner),
            **dict.fromkeys(
                ("oneOf", "anyOf", "allOf", "prefixItems"), st.lists(inner, min_size=1, max_size=2)
            ),
            **dict.fromkeys(
                ("properties", "patternProperties"), st.dictionaries(st.sampled_from("ab"), inner)
            ),
        },
    ),
    max_leaves=6,
)


def of(schema, **more):
    return ArgumentCheck({"type": "object", "properties": {"x": schema}, **more})


@given(SCHEMAS, VALUES)
@settings(max_examples=200)
def test_what_a_schema_allows_is_never_refused(schema, value):
    assert of(schema).problem({"x": value}) is None or not jsonschema_rs.is_valid(schema, value)


@pytest.mark.parametrize(
    ("schema", "wrong"),
    [
        ({"pattern": "^[A-Z]{3}$"}, "abc"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, 1),
        ({"items": {"exclusiveMinimum": 0}}, [0]),
        ({"$ref": "#"}, {"x": {"x": 1}}),
        ({"$ref": "#/$defs/a~1b"}, "c"),
    ],
)
def test_the_usual_keywords_are_enforced(schema, wrong):
    assert of(schema, **{"$defs": {"a/b": {"enum": ["a"]}}}).problem({"x": wrong}).startswith("Invalid x")


def test_references_that_double_at_every_level_do_not_take_for_ever():
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {}}
    assert of({"$ref": "#/$defs/d0"}, **{"$defs": levels}).problem({"x": 1}) is None


def test_a_costly_pattern_is_left_out_and_the_rest_is_still_checked():
    check = of({"type": "string", "pattern": r"^\p{L}{100}x"})
    assert (check.problem({"x": "short"}), check.problem({"x": 1}) is None) == (None, False)
