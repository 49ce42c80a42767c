"""A field that the gateway does not know is listed, unless it would change what the result means."""

import pytest

from harness.gateway import HI
from tests.gateway.rig import CHAT
from worker.errors import InvalidRequest
from worker.gateway.apis.anthropic.request import MessageBody
from worker.gateway.apis.openai.request import ChatBody, CompletionBody
from worker.gateway.apis.responses.request import ResponseBody
from worker.gateway.bodies import MAX_DROPPED_NAMES

CHATS = "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f", "colour": "red"}}


@pytest.mark.parametrize(
    ("given", "dropped"),
    [
        ({"min_tokens": 5, "cache_prompt": False}, ["min_tokens", "cache_prompt"]),
        ({"new": None, "store": True, "top_k": 5, "guided_json": {}}, []),
        ({"tools": [TOOL, TOOL]}, ["tools.function.colour"]),
        ({"stream_options": {"include_usage": True, "often": True}}, ["stream_options.often"]),
        ({"messages": [HI[0] | {"mood": "glad"}]}, ["messages.mood"]),
        ({"metadata": {"any": {"thing": 1}}}, []),
        ({"x" * 1000: 1}, ["x" * 64]),
    ],
)
def test_unknown_fields_are_listed_at_any_depth(given, dropped):
    assert ChatBody.read(CHAT | given).dropped_options == dropped


BODIES = {
    ChatBody: CHAT,
    CompletionBody: {"prompt": "Once"},
    ResponseBody: {"input": "Hi"},
    MessageBody: CHAT | {"max_tokens": 5},
}
JSON = {"type": "json_schema", "schema": {"type": "object"}}


@pytest.mark.parametrize(
    ("kind", "given", "field", "advice"),
    [
        (ChatBody, {"max_token": 5}, "max_token", "mean max_tokens?"),
        (ChatBody, {"maxTokens": 5}, "maxTokens", "mean max_tokens?"),
        (ChatBody, {"max_output_tokens": 5}, "max_output_tokens", "mean max_tokens?"),
        (ChatBody, {"response_fromat": JSON}, "response_fromat", "mean response_format?"),
        (ChatBody, {"stop_sequences": ["."]}, "stop_sequences", "mean stop?"),
        (ChatBody, {"tool": [TOOL]}, "tool", "mean tools?"),
        (ChatBody, {"systemPrompt": "Be brief."}, "systemPrompt", "put it into messages"),
        (
            ChatBody,
            {"tools": [{"function": {"name": "f", "input_schema": {"type": "object"}}}]},
            "tools.0.function.input_schema",
            "mean parameters?",
        ),
        (CompletionBody, {"max_completion_tokens": 500}, "max_completion_tokens", "mean max_tokens?"),
        (ResponseBody, {"max_ouput_tokens": 5}, "max_ouput_tokens", "mean max_output_tokens?"),
        (ResponseBody, {"text_format": JSON}, "text_format", "calls it text.format"),
        (ResponseBody, {"system": "Be brief."}, "system", "mean instructions?"),
        (MessageBody, {"instructions": "Be brief."}, "instructions", "mean system?"),
        (MessageBody, {"stop_sequence": ["."]}, "stop_sequence", "mean stop_sequences?"),
        (MessageBody, {"output_config": {"fromat": JSON}}, "output_config.fromat", "mean format?"),
        (MessageBody, {"output_config": JSON}, "output_config.schema", "output_config.format"),
        (MessageBody, {"messages": [HI[0] | {"tool_calls": [{}]}]}, "messages.0.tool_calls", "tool_use"),
    ],
)
def test_a_field_that_decides_the_result_is_refused_under_a_wrong_name(kind, given, field, advice):
    with pytest.raises(InvalidRequest) as caught:
        kind.read(BODIES[kind] | given)
    assert caught.value.field == field
    assert advice in str(caught.value)


def test_hints_with_similar_names_and_a_field_given_under_both_names_are_only_listed():
    similar = {"min_tokens": 1, "max_input_tokens": 1, "top_a": 0.1, "stop_token_ids": [2], "temprature": 1}
    harmless = similar | {"maxTokens": 5, "stop_sequences": []}
    assert ChatBody.read(CHAT | harmless | {"max_completion_tokens": 5}).dropped_options == list(harmless)


def test_the_list_has_a_limit_that_hides_no_refusal():
    many = CHAT | {f"field_{number}": 1 for number in range(1000)}
    assert len(ChatBody.read(many).dropped_options) == MAX_DROPPED_NAMES
    with pytest.raises(InvalidRequest, match=r"^guided_regex: "):
        ChatBody.read(many | {"guided_regex": "yes|no"})


@pytest.mark.parametrize(("route", "body"), [(CHATS, CHAT), ("/v1/completions", {"prompt": "Once"})])
async def test_a_response_lists_them_whole_or_streamed(rig, route, body):
    whole, _ = await rig.answered(route, body | {"novel": 1}, "Yes")
    streamed, _ = await rig.answered(route, body | {"novel": 1, "stream": True}, "Yes")
    assert whole.json["dropped_options"] == streamed.events[-2]["dropped_options"] == ["novel"]


@pytest.mark.parametrize(
    ("route", "body", "nested"),
    [
        ("/v1/responses", {"input": [HI[0] | {"mood": "glad"}]}, "input.mood"),
        ("/v1/messages", {"messages": [HI[0] | {"mood": "glad"}], "max_tokens": 5}, "messages.mood"),
    ],
)
async def test_responses_and_messages_follow_the_same_rules(rig, route, body, nested):
    answer, _ = await rig.answered(route, body | {"novel": 1}, "Yes")
    assert answer.json["dropped_options"] == [nested, "novel"]
    refused = await rig.ask("POST", route, body | {"guided_regex": "yes|no"})
    assert (refused.status, "guided_regex: " in refused.text) == (400, True)


async def test_a_new_reply_lists_those_inside_its_messages(rig):
    created = await rig.ask("POST", "/v1/replies", {"messages": [HI[0] | {"mood": "glad"}]})
    assert created.json["dropped_options"] == ["messages.mood"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/replies", CHAT | {"temprature": 1}),
        ("/generate", {"inputs": "Once", "parameters": {"temprature": 1}}),
    ],
)
async def test_our_own_routes_and_tgis_refuse_them_with_the_nearest_name(rig, route, body):
    refused = await rig.ask("POST", route, body)
    assert refused.status in (400, 422)
    assert "Did you mean temperature?" in refused.text


async def test_a_404_names_the_path(rig):
    answer = await rig.ask("POST", "/v1/v1/chat/completions?token=secret", CHAT)
    assert answer.status == 404
    assert answer.json["error"]["message"] == "There is no route /v1/v1/chat/completions. See /openapi.json."


@pytest.mark.parametrize(("path", "is_tgis"), [("/generate/more", True), ("/generated", False)])
async def test_a_404_below_a_route_has_the_shape_of_that_routes_errors(rig, path, is_tgis):
    assert isinstance((await rig.ask("POST", path)).json["error"], str) == is_tgis
