"""The less common forms of OpenAI's bodies, and the words and fields that its clients look for."""

import pytest
from openai.types.chat import ChatCompletion

from tests.gateway.rig import CHAT
from worker.errors import ContentFiltered, ContextOverflow, InvalidRequest, Refusal
from worker.gateway.apis.openai.request import ChatBody
from worker.protocol import PromptTokensResponse, ScoredToken

CHATS, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("a", "b", "c")]
SCHEMA = {"type": "object", "required": ["n"]}


def allowing(mode, *tools):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}
    return CHAT | {"tools": TOOLS, "tool_choice": choice}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_the_model_is_offered_only_the_allowed_tools(mode):
    options = ChatBody.read(allowing(mode, TOOLS[2], TOOLS[0])).submission().options
    assert ([tool["name"] for tool in options["tools"]], options["tool_choice"]) == (["a", "c"], mode)


def test_a_schema_beside_json_object_is_enforced_and_a_description_is_listed():
    body = ChatBody.read(CHAT | {"response_format": {"type": "json_object", "schema": SCHEMA}})
    assert (body.submission().options["grammar"]["value"], body.dropped_options) == (SCHEMA, [])
    named = {"type": "json_object", "json_schema": {"schema": SCHEMA}}
    assert ChatBody.read(CHAT | {"response_format": named}).submission().options["grammar"]["value"] == SCHEMA
    described = {"type": "json_schema", "json_schema": {"name": "n", "description": "N", "schema": SCHEMA}}
    dropped = ChatBody.read(CHAT | {"response_format": described}).dropped_options
    assert dropped == ["response_format.json_schema.description"]


@pytest.mark.parametrize(
    ("given", "field"),
    [
        (
            allowing("auto", {"type": "function", "function": {"name": "d"}}),
            "tool_choice.allowed_tools.tools.0",
        ),
        (allowing("sometimes", TOOLS[0]), "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "sql"}}]}, "tools.0.type"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": [{"role": "assistant", "content": "{", "prefix": True}]}, "messages.0.prefix"),
        ({"messages": [{"role": "assistant", "content": "{", "partial": True}]}, "messages.0.partial"),
        ({"text": {"format": {"type": "json_object"}}}, "text.format"),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, "output_config.format"),
        ({"background": True}, "background"),
        ({"system": "Be brief."}, "system"),
        ({"moderation": {"model": "m", "policy": {"output": {"mode": "block"}}}}, "moderation.policy"),
    ],
)
def test_what_would_change_the_meaning_is_refused(given, field):
    with pytest.raises(InvalidRequest) as caught:
        ChatBody.read(CHAT | given).submission()
    assert caught.value.field == field


async def test_other_servers_hints_are_listed(rig):
    hints = {"min_tokens": 2, "moderation": {"model": "m"}, "repeat_penalty": 1.1, "stop_token_ids": [2]}
    neutral = {"continue_final_message": False, "add_generation_prompt": True}
    answer, _ = await rig.answered(CHATS, CHAT | hints | neutral)
    assert answer.json["dropped_options"] == list(hints)


async def test_no_error_shows_how_bodies_are_validated(rig):
    def named(**fields):
        return {"response_format": {"type": "json_schema", "json_schema": fields}}

    for given, message in [
        ({"response_format": "json"}, "response_format: Input should be a valid dictionary"),
        (named(schema=5), "response_format.json_schema.schema: Input should be a valid dictionary"),
        (named(schema={}, name=5), "response_format.json_schema.name: Input should be a valid string"),
        (
            {"response_format": {"type": "json", "value": 5}},
            "response_format.value: Input should be a valid dictionary",
        ),
        ({"response_format": {"type": "regex"}}, "response_format.value: give the pattern as a string"),
        ({"grammar": {"type": "json", "value": []}}, "grammar.value: Input should be a valid dictionary"),
        ({"plugins": [{}]}, "plugins.0.url: Field required"),
        ({"tools": ["f"]}, "tools.0: Input should be a valid dictionary"),
    ]:
        error = (await rig.ask("POST", CHATS, CHAT | given)).json["error"]
        assert (error["message"], error["param"]) == (message, message.partition(":")[0])


async def test_an_overflow_has_the_words_that_make_clients_shorten_a_chat(rig):
    asking, script = await rig.begin(CHATS, CHAT)
    await script.fail(ContextOverflow("the last message is too long.", field="input"))
    error = (await asking).json["error"]
    assert (error["code"], error["param"]) == ("context_overflow", "messages")
    assert "too long. This model's maximum context length is" in error["message"]
    assert "context_length_exceeded" in error["message"]


async def test_a_message_and_its_scores_have_every_field_that_openai_always_sends(rig):
    answer, _ = await rig.answered(CHATS, CHAT | {"logprobs": True}, "Yes")
    [choice] = ChatCompletion.model_validate(answer.json).choices
    assert "refusal" in choice.message.model_fields_set & choice.logprobs.model_fields_set


async def ended_by(rig, error, route, body):
    asking, script = await rig.begin(route, body)
    await script.say("So far")
    await script.fail(error)
    return await asking


@pytest.mark.parametrize(("route", "body"), [(CHATS, CHAT), (COMPLETIONS, {"prompt": "Once"})])
async def test_a_servers_content_filter_is_a_finish_reason_and_a_hooks_refusal_an_error(rig, route, body):
    [choice] = (await ended_by(rig, ContentFiltered(), route, body)).json["choices"]
    text = choice["message"]["content"] if route == CHATS else choice["text"]
    assert (choice["finish_reason"], text) == ("content_filter", "So far")
    *_, last, done = (await ended_by(rig, ContentFiltered(), route, body | {"stream": True})).events
    assert (last["choices"][0]["finish_reason"], done) == ("content_filter", "[DONE]")
    assert (await ended_by(rig, Refusal("No."), route, body)).json["error"]["code"] == "refused"


async def test_prompts_of_token_ids_reach_the_worker_and_are_echoed_with_their_scores(rig):
    _, request = await rig.answered(COMPLETIONS, {"prompt": [5, 60]})
    assert (request.input, request.parameters.input_is_ids) == ("5 60", True)

    body = {"prompt": [[5, 60]], "echo": True, "logprobs": 1, "max_tokens": 1}
    asking, script = await rig.begin(COMPLETIONS, body)
    scores = (
        ScoredToken(token_id=5, text="Once", log_prob=None),
        ScoredToken(token_id=60, text=" up", log_prob=-1.0),
    )
    await script.send(PromptTokensResponse, tokens=scores)
    await script.say("on")
    await script.end()
    [choice] = (await asking).json["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("Once upon", [None, -1.0, -0.5])
