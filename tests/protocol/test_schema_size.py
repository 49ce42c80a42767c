"""The bound on schemas: what it counts, whom it refuses, and whom it lets through."""

import json
from typing import Literal, Union

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import create_model

from harness.schemas import chain_of_definitions, doubling, optional_properties, record, shared_constant
from worker.errors import InvalidRequest
from worker.protocol import WorkParameters
from worker.protocol.schema_size import Extent, SchemaMeter, check_schemas

TOO_LARGE, TOO_DEEP = "1,000,000 JSON values", "1,024 levels"
BULK = list(range(5000))


def check(*tools, grammar=None):
    definitions = [{"name": f"tool{n}", "parameters": schema} for n, schema in enumerate(tools)]
    check_schemas(WorkParameters(tools=definitions, grammar=grammar and {"type": "json", "value": grammar}))


def uses(reference, count=300):
    return {"anyOf": [dict(reference) for _ in range(count)]}


@pytest.mark.parametrize(
    ("schema", "limit"),
    [(chain_of_definitions(), TOO_DEEP), (shared_constant(), TOO_LARGE), (doubling(), TOO_LARGE)],
    ids=["chain", "constant", "doubling"],
)
def test_a_small_schema_that_expands_too_far_is_refused_by_field_and_limit(schema, limit):
    with pytest.raises(InvalidRequest, match=f"^tools: .*{limit}"):
        check(schema)
    with pytest.raises(InvalidRequest, match=f"^grammar: .*{limit}"):
        check(grammar=schema)


def test_a_chain_that_is_closed_into_a_ring_is_as_deep():
    ring = chain_of_definitions()
    ring["$defs"]["d1000"] = {"$ref": "#"}
    with pytest.raises(InvalidRequest, match=TOO_DEEP):
        check(ring)


@pytest.mark.parametrize(
    "definition",
    [
        *({keyword: BULK} for keyword in ("const", "enum", "default", "examples", "required", "x-other")),
        {"description": "a" * 200_000},
        {"properties": {"a" * 200_000: True}},
    ],
    ids=lambda definition: next(iter(definition)),
)
def test_the_bulk_counts_under_any_keyword(definition):
    check(uses({"$ref": "#/$defs/a"}, 100) | {"$defs": {"a": definition}})
    with pytest.raises(InvalidRequest, match=TOO_LARGE):
        check(uses({"$ref": "#/$defs/a"}) | {"$defs": {"a": definition}})


@pytest.mark.parametrize(
    ("reference", "rest"),
    [
        ({"$ref": "#/definitions/a"}, {"definitions": {"a": {"enum": BULK}}}),
        ({"$ref": "#/x/a~1b~0%20c"}, {"x": {"a/b~ c": {"enum": BULK}}}),
        ({"$ref": "#/allOf/1"}, {"allOf": [{}, {"enum": BULK}]}),
        ({"$ref": "#/$defs/a/not"}, {"$defs": {"a": {"not": {"enum": BULK}}}}),
        ({"$ref": "#a"}, {"$defs": {"x": {"$anchor": "a", "enum": BULK}}}),
        ({"$ref": "#a"}, {"$defs": {"x": {"$id": "#a", "enum": BULK}}}),
        ({"$dynamicRef": "#a"}, {"$defs": {"x": {"$dynamicAnchor": "a", "enum": BULK}}}),
        ({"$ref": "urn:a"}, {"$defs": {"x": {"$id": "urn:a", "enum": BULK}}}),
        ({"$ref": "../b/c#/not"}, {"$id": "http://h/a/r", "x": {"$id": "/b/c", "not": {"enum": BULK}}}),
        ({"$ref": "http://h/r#/x"}, {"$id": "http://h/r", "x": {"enum": BULK}}),
        (
            {"$ref": "b"},
            {"$schema": "http://json-schema.org/draft-04/schema#", "x": {"id": "b", "enum": BULK}},
        ),
    ],
)
def test_every_form_of_reference_is_followed(reference, rest):
    check(uses(reference, 100) | rest)
    with pytest.raises(InvalidRequest, match=TOO_LARGE):
        check(uses(reference) | rest)


def test_a_pointer_inside_an_embedded_schema_starts_from_that_schema():
    with pytest.raises(InvalidRequest, match=TOO_LARGE):
        check({"items": {"$id": "inner", "x": {"enum": BULK}} | uses({"$ref": "#/x"})})


def test_the_schemas_of_a_request_count_together():
    third = shared_constant(properties=60)
    check(third, third)
    with pytest.raises(InvalidRequest, match=f"^grammar: .*{TOO_LARGE}"):
        check(third, third, grammar=third)


def test_pydantic_models_that_all_refer_to_each_other_pass():
    names = [f"Node{n}" for n in range(40)]
    child = Union[tuple(names)]  # noqa: UP007
    models = {name: create_model(name, kind=Literal[name], left=child, rest=list[child]) for name in names}
    for model in models.values():
        model.model_rebuild(_types_namespace=models)
    schema = models["Node0"].model_json_schema()
    assert len(schema["$defs"]) == 40
    check(*[schema] * 20, grammar=schema)


def test_a_full_set_of_large_tools_passes():
    """As from an OpenAPI document: long descriptions, shared types inside shared types, and 4 MB in all."""
    text = {"type": "string", "description": "What this field means, and when to set it. " * 4}
    types = {"t0": record(**{f"field{n}": text for n in range(10)})}
    for level in range(1, 5):
        inner = {"$ref": f"#/$defs/t{level - 1}"}
        types[f"t{level}"] = record(one=inner, other=inner, **{f"field{n}": text for n in range(12)})
    tools = [record(body={"$ref": "#/$defs/t4"}) | {"$defs": types}] * 256
    assert len(json.dumps(tools)) > 3_500_000
    check(*tools)
    check(*[optional_properties(500)] * 256)


def test_a_long_id_is_not_read_again_for_free_by_each_reference():
    references = [{"$ref": f"other{n}"} for n in range(20_000)]
    with pytest.raises(InvalidRequest, match=TOO_LARGE):
        check({"$id": "http://h/" + "a/" * 500_000, "anyOf": references})


def test_schemas_with_very_many_objects_are_refused_as_they_are():
    half = {"anyOf": [{} for _ in range(100_000)]}
    check(half)
    with pytest.raises(InvalidRequest, match=r"^tools: .*200,000 objects and arrays"):
        check(half, half)


def measure(schema):
    return SchemaMeter().add(schema)


def trees(leaves):
    return st.recursive(
        st.sampled_from([1, "a", None]) | leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
        max_leaves=6,
    )


def definitions(may_use):
    """Five definitions, of which number `n` may use those that `may_use(n)` lists."""

    def definition(n):
        references = [st.builds(lambda m=m: {"$ref": f"#/$defs/{m}"}) for m in may_use(n)]
        return st.fixed_dictionaries({"x": trees(st.one_of(references))})

    return st.fixed_dictionaries({str(n): definition(n) for n in range(5)})


def written_out(value, table):
    """What a value holds and how deep it is, found the slow way."""
    if not isinstance(value, dict | list):
        return Extent(0, 0)
    inner = [written_out(each, table) for each in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, dict) and "$ref" in value:
        inner.append(written_out(table[value["$ref"].rpartition("/")[2]], table))
    return Extent(
        len(value) + sum(each.values for each in inner), 1 + max((each.depth for each in inner), default=0)
    )


@given(definitions(lambda n: range(n + 1, 5)))
@settings(max_examples=50)
def test_without_recursion_the_measure_is_that_of_writing_it_all_out(table):
    root = {"allOf": [{"$ref": f"#/$defs/{n}"} for n in table]}
    expected, extent = written_out(root, table), measure(root | {"$defs": table})
    assert extent.values == expected.values + 1 + len(table)  # The table, and its entries.
    assert extent.depth >= expected.depth


@given(definitions(lambda n: range(5)), st.permutations("01234"))
@settings(max_examples=50)
def test_with_recursion_the_measure_is_finite_and_the_order_of_definitions_does_not_change_it(table, order):
    reordered = {name: table[name] for name in order}
    assert measure({"$defs": reordered, "$ref": "#/$defs/0"}) == measure(
        {"$ref": "#/$defs/0", "$defs": table}
    )
