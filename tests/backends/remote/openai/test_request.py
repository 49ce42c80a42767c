"""How the options for thinking, defaults, schemas and markers are spelled."""

import json

import pytest

from harness.model_server import Special, says
from tests.backends.helpers import chat, collect, text_of
from tests.backends.remote.openai.serving import serving
from worker.backends.remote.openai.schemas import MAX_INLINED_BYTES, SchemaFlattener
from worker.protocol import NEUTRAL_SAMPLING, ToolDefinition

HI = chat("Hi")
OPEN = {"type": "object", "properties": {"n": {"type": "integer"}}}


async def body_for(flavor, inputs=HI, *, fields=None, **given):
    async with serving(flavor, **fields or {}) as (server, backend):
        await collect(backend, inputs, **given)
    (sent,) = server.requests
    return sent.parameters


@pytest.mark.parametrize("flavor", ["vllm", "sglang", "llamacpp", "ollama", "webui", "openai"])
async def test_an_unset_option_is_left_to_the_model_and_a_neutral_one_is_sent(flavor):
    unset = frozenset(NEUTRAL_SAMPLING)
    assert not (await body_for(flavor, unset=unset)).keys() & {*unset, "repeat_penalty"}
    body = await body_for(flavor, unset=unset - {"temperature", "top_p"}, temperature=1, top_p=0.5)
    assert {name: body[name] for name in body.keys() & unset} == {"temperature": 1, "top_p": 0.5}


@pytest.mark.parametrize(
    ("flavor", "effort", "sent"),
    [
        *(
            (flavor, "none", {"reasoning_effort": "none"})
            for flavor in ("vllm", "sglang", "ollama", "openai")
        ),
        ("llamacpp", "none", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("llamacpp", "low", {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "low"}}),
        ("webui", "none", {"enable_thinking": False}),
    ],
)
async def test_the_effort_has_each_servers_own_spelling(flavor, effort, sent):
    assert (await body_for(flavor, reasoning_effort=effort)).items() >= sent.items()


@pytest.mark.parametrize(
    ("flavor", "thinks", "declared"),
    [
        ("vllm", False, {"reasoning_effort", "chat_template_kwargs"}),
        ("ollama", True, {"reasoning_effort"}),
        ("ollama", False, set()),
        ("tgi", True, set()),
    ],
)
async def test_a_template_option_is_declared_only_where_the_server_has_it(flavor, thinks, declared):
    async with serving(flavor, thinks=thinks) as (_, backend):
        assert (await backend.ready()).options & {"reasoning_effort", "chat_template_kwargs"} == declared


async def test_template_arguments_from_the_effort_the_job_and_the_operator_are_merged():
    operators = {"extra": {"chat_template_kwargs": {"b": 2}}}
    body = await body_for(
        "llamacpp", fields=operators, reasoning_effort="none", chat_template_kwargs={"a": 1}
    )
    assert body["chat_template_kwargs"] == {"enable_thinking": False, "a": 1, "b": 2}


@pytest.mark.parametrize("flavor", ["openai", "vllm"])
@pytest.mark.parametrize("written", [{"name": "person", "strict": False}, {"name": "person"}])
async def test_a_schemas_name_and_strictness_are_as_the_caller_wrote_them(flavor, written):
    body = await body_for(flavor, grammar={"type": "json", "value": OPEN} | written)
    assert body["response_format"]["json_schema"] == {"schema": OPEN} | written


async def test_a_function_is_strict_only_if_the_caller_said_so():
    tools = (ToolDefinition(name="a", strict=True), ToolDefinition(name="b"))
    body = await body_for("openai", tools=tools)
    assert [tool["function"].get("strict", "unsaid") for tool in body["tools"]] == [True, "unsaid"]


@pytest.mark.parametrize("flavor", ["vllm", "sglang", "llamacpp", "webui"])
async def test_special_tokens_that_are_markup_are_kept(flavor):
    async with serving(flavor, generate=says(Special("[CALL]"), "a")) as (_, backend):
        assert text_of(await collect(backend, "Hi")) == "a"
        assert text_of(await collect(backend, "Hi", markers=("[CALL]",))) == "[CALL]a"


async def test_tgi_gets_json_mode_as_a_regex_and_no_more_tokens_than_a_grammar_lasts():
    body = await body_for("tgi", grammar={"type": "json", "value": {"type": "object"}}, max_new_tokens=3000)
    assert (body["response_format"]["type"], body["max_tokens"]) == ("regex", 1024)


async def test_ollama_gets_a_nested_model_inlined():
    place = {"type": "object", "properties": {"kind": {"const": "city"}}, "required": ["kind"]}
    schema = {
        "$defs": {"Place": place},
        "properties": {
            "a": {"$ref": "#/$defs/Place", "description": "From"},
            "b": {"oneOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
            "c": {"allOf": [{"$ref": "#/$defs/Place"}, OPEN | {"required": ["n"]}]},
        },
    }
    body = await body_for("ollama", tools=(ToolDefinition(name="go", parameters=schema),))
    flat = place | {"properties": {"kind": {"enum": ["city"]}}}
    assert body["tools"][0]["function"]["parameters"]["properties"] == {
        "a": flat | {"description": "From"},
        "b": {"anyOf": [flat, {"type": "null"}]},
        "c": flat | {"properties": flat["properties"] | OPEN["properties"], "required": ["kind", "n"]},
    }


def test_inlining_ends_at_a_cycle_and_at_its_limit():
    node = {"properties": {"next": {"$ref": "#/$defs/Node"}}}
    flat = SchemaFlattener().flatten({"$defs": {"Node": node}, "properties": {"a": {"$ref": "#/$defs/Node"}}})
    assert flat["properties"] == {"a": node}

    doubling = {
        f"D{n}": {"properties": {name: {"$ref": f"#/$defs/D{n + 1}"} for name in "ab"}} for n in range(40)
    }
    flat = SchemaFlattener().flatten({"$defs": doubling, "$ref": "#/$defs/D0"})
    assert len(json.dumps(flat)) < 2 * MAX_INLINED_BYTES
