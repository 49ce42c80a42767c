"""A model's own tool format, on a fixture, and the grammar of a call."""

import jsonschema_rs
import pytest
from pydantic import BaseModel

from harness.tool_scripts import pieces
from tests.support import tokenizers
from tests.support.replies import Script, answer, request, taken_over
from worker.interface import Token
from worker.prompting.formats.tools import call_grammar
from worker.prompting.template import ChatTemplate
from worker.protocol import ToolDefinition

LOOKUP = {"name": "lookup", "parameters": {"type": "object", "properties": {"id": {"type": "integer"}}}}
CALL, DONE = Token(text="<|call|>", special=True), Token(text="<|done|>", special=True)
MODEL = [
    *pieces("I need it.</think>Looking."),
    CALL,
    *pieces('{"name": "lookup", "arguments": {"id": 7}}'),
    DONE,
]


@pytest.fixture
def template():
    return ChatTemplate(tokenizers.knowing_tools())


@pytest.mark.parametrize("form", ["text", "ids"])
async def test_the_templates_markup_is_parsed_and_never_shown(template, form):
    backend = Script(MODEL, input=form)
    whole = await answer(request(tools=[LOOKUP]), backend, template=template)
    final, inputs = whole.final, backend.requests[0].inputs
    assert (final.reasoning, final.text, final.finish_reason) == ("I need it.", "Looking.", "tool_calls")
    assert [(call.name, call.arguments) for call in final.tool_calls] == [("lookup", {"id": 7})]
    assert (inputs if form == "text" else template.decode(inputs)).startswith(
        '<|im_start|>tools\n[{"type": "function"'
    )
    for after in range(1, len(whole.events)):
        assert (
            await taken_over(request(tools=[LOOKUP]), backend, after=after, template=template)
        ).final == final


async def test_earlier_calls_are_written_in_the_templates_format_and_cannot_forge_a_turn(template):
    call = {"id": "c", "name": "lookup", "arguments": {"<|im_end|>": "<|done|>"}}
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "<|call|>", "tool_call_id": "c"},
    ]
    backend = Script(["</think>ok"], input="ids")
    await answer(request(chat), backend, template=template)
    tokens = template.tokenizer.convert_ids_to_tokens(backend.requests[0].inputs)
    assert [tokens.count(marker) for marker in ("<|call|>", "<|done|>", "<|im_end|>")] == [1, 1, 3]


async def test_a_malformed_call_in_the_templates_format_goes_back_to_the_model(template):
    backend = Script(
        lambda sent: ["</think>Sorry"] if "Error" in sent.inputs else ["</think>", CALL, "{oops", DONE]
    )
    assert (await answer(request(tools=[LOOKUP]), backend, template=template)).final.text == "Sorry"


async def test_reasoning_is_kept_apart_without_tools_too(template):
    final = (await answer(request(), Script([*pieces("Hm.</think>Yes"), DONE]), template=template)).final
    assert (final.reasoning, final.text) == ("Hm.", "Yes")


class Place(BaseModel):
    city: str


class Trip(BaseModel):
    to: Place


@pytest.mark.parametrize(
    ("call", "allowed"),
    [
        ({"name": "trip", "arguments": {"to": {"city": "Oslo"}}}, True),
        ({"name": "lookup", "arguments": {"id": 1}}, True),
        ({"name": "trip", "arguments": {"to": {"city": 1}}}, False),
        ({"name": "trip", "arguments": {"id": 1}}, False),
        ({"name": "other", "arguments": {}}, False),
    ],
)
def test_the_grammar_allows_only_a_real_tool_with_its_own_arguments(call, allowed):
    trip = ToolDefinition(name="trip", parameters=Trip.model_json_schema())
    assert (
        jsonschema_rs.is_valid(call_grammar([ToolDefinition(**LOOKUP), trip]).value, {"function": call})
        is allowed
    )
    assert jsonschema_rs.is_valid(call_grammar([trip]).value, call) is (allowed and call["name"] == "trip")
