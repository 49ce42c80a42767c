import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.schemas import optional_properties, shared_constant
from worker.protocol import argument_check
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


@given(SCHEMAS, VALUES, st.integers(0, 3000))
@settings(max_examples=200)
def test_nor_is_it_when_only_part_of_the_schema_fits_the_copy(schema, value, room):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(argument_check, "MAX_COPY_BYTES", room)
        assert of(schema).problem({"x": value}) is None or not jsonschema_rs.is_valid(schema, value)


@pytest.mark.parametrize(
    ("schema", "wrong"),
    [
        ({"pattern": "^[A-Z]{3}$"}, "abc"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, 1),
        ({"items": {"exclusiveMinimum": 0}}, [0]),
        ({"multipleOf": 0.5}, 0.3),
        ({"allOf": [{"minimum": 1}, {"maximum": 2}]}, 3),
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


@pytest.mark.parametrize("padding", ["a" * 500_000, [1e-9] * 50_000], ids=["text", "numbers"])
def test_large_arguments_do_not_turn_an_ordinary_check_off(padding):
    check = of({"pattern": r"^[\w/-]{1,20}\.txt$"})
    assert check.problem({"x": "notes/a.txt", "padding": padding}) is None
    assert check.problem({"x": "../a.txt", "padding": padding}).startswith("Invalid x")


def test_a_value_that_fits_no_alternative_is_told_so():
    problem = of({"anyOf": [{"type": "string"}, {"type": "null"}]}).problem({"x": 1})
    assert problem == "Invalid x: it fits none of the schemas that are allowed there"


def test_a_schema_that_is_too_large_to_copy_is_checked_as_far_as_it_fits():
    assert ArgumentCheck(shared_constant(objects=300)).problem({"p0": 1}).startswith("Invalid p0")
    wide = ArgumentCheck(optional_properties() | {"additionalProperties": False, "required": ["p7999"]})
    assert (wide.problem({"p7999": "a"}), bool(wide.problem({"p0": "a"}))) == (None, True)


COSTLY = """
import resource
from harness.schemas import doubling, shared_constant
from worker.protocol.argument_check import ArgumentCheck

resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for schema in (shared_constant(), shared_constant(600, 2000), shared_constant(1, 300_000)):
    assert ArgumentCheck(schema).problem({"other": 1}) is None

name = "a" * 500_000
for bulk in ({"enum": [{"a": [0] * 50_000}]}, {"properties": {name: {}}}, {"required": [name]}):
    ArgumentCheck(shared_constant() | {"$defs": {"c": bulk}}).problem({"p0": {}})

unused = [ArgumentCheck(doubling(12)) for _ in range(2560)]
failing = {"properties": {"x": {"anyOf": [{"items": {"type": "string"}} for _ in range(1000)]}}}
assert ArgumentCheck(failing).problem({"x": [0] * 100})
ArgumentCheck(failing).problem({"x": [0] * 100_000})

for schema, value in [
    ({"items": {"allOf": [{"minimum": n + 0.5} for n in range(3000)]}}, [10**3000] * 10),
    ({"items": {"enum": [n + 0.5 for n in range(40_000)]}}, [39_999.5] * 1000),
    *[({"allOf": [{"pattern": "(?i)" + "[\\x01-\\U0010ffff]" * 100}] * 8}, "a")] * 10,
]:
    ArgumentCheck({"properties": {"x": schema}}).problem({"x": value})
"""


def test_costly_schemas_and_arguments_stay_within_a_cap_on_memory_and_time():
    done = subprocess.run([sys.executable, "-c", COSTLY], cwd=Path(__file__).parents[2], capture_output=True)
    assert done.returncode == 0, done.stderr[-1000:]
