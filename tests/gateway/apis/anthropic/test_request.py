"""Anthropic's bodies, as what the fleet is asked. No sockets."""

import pytest

from harness.gateway import HI
from worker.errors import InvalidRequest
from worker.gateway.apis.anthropic.request import CountBody, MessageBody

BODY = {"model": "m", "max_tokens": 50, "messages": HI}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": None}}


def result(call_id, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, **fields}


def submission(**fields):
    return MessageBody.read(BODY | fields).submission()


def chat(*messages, **fields):
    [ours] = submission(messages=list(messages), **fields).inputs
    return [{name: value for name, value in turn.items() if value or name == "content"} for turn in ours]


def test_results_follow_their_calls_and_a_thought_stays_only_with_calls():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    redacted = {"type": "redacted_thinking", "data": "x"}
    ours = chat(
        *HI,
        assistant(thought, text("Hel"), redacted, text("lo")),
        user(text("One")),
        user(text("Two")),
        assistant(thought, use("a")),
        assistant(use("b")),
        user(text("Go on"), result("a", content="Sun")),
        user(result("b", content=[text("Rain"), text("Wind")])),
        {"role": "system", "content": "Be brief."},
    )

    calls = [{"id": name, "name": "weather", "arguments": {"city": None}} for name in "ab"]
    assert ours == [
        *HI,
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "One\nTwo"},
        {"role": "assistant", "content": "", "tool_calls": calls, "reasoning": "Hm."},
        {"role": "tool", "tool_call_id": "a", "content": "Sun"},
        {"role": "tool", "tool_call_id": "b", "content": "Rain\nWind"},
        {"role": "user", "content": "Go on"},
        {"role": "system", "content": "Be brief."},
    ]


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({}, ""),
        ({"is_error": True}, "Error: the tool failed."),
        ({"is_error": True, "content": "No such city"}, "Error: No such city"),
        ({"status": "failed", "content": "Error: no such city"}, "Error: no such city"),
    ],
)
def test_the_model_is_told_of_a_failed_call(fields, content):
    assert chat(*HI, assistant(use("a")), user(result("a", **fields)))[-1]["content"] == content


@pytest.mark.parametrize(
    "system",
    [
        "Be brief.",
        [text("x-anthropic-billing-header: cc_version=2.1; cch=5f1;"), text("Be brief.") | CACHED],
        "x-anthropic-billing-header: cch=5f1;\nBe brief.",
    ],
)
def test_the_system_prompt_comes_first_without_claude_codes_billing_line(system):
    assert chat(*HI, system=system) == [{"role": "system", "content": "Be brief."}, *HI]


def test_a_call_with_a_long_id_from_another_service_keeps_its_result():
    _, turn, answer = chat(*HI, assistant(use("x" * 2000)), user(result("x" * 2000)))
    assert turn["tool_calls"][0]["id"] == answer["tool_call_id"]
    assert len(answer["tool_call_id"]) <= 40


def test_an_empty_prefill_is_no_prefill():
    assert chat(*HI, {"role": "assistant", "content": ""}) == HI


def test_documents_of_text_and_search_results_are_text():
    plain = {"type": "text", "media_type": "text/plain", "data": "Grass is green."}
    [message] = chat(
        user(
            {"type": "document", "source": plain, "title": "Grass", "context": "From 1990"},
            {"type": "document", "source": {"type": "content", "content": [text("Sky is blue.")]}},
            {"type": "search_result", "title": "Sea", "source": "atlas", "content": [text("It is wet.")]},
        )
    )
    assert message["content"] == "Grass\nFrom 1990\nGrass is green.\nSky is blue.\nSea (atlas)\nIt is wet."


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"temperature": 0.5, "top_k": 5}, {"temperature": 0.5, "top_k": 5, "max_new_tokens": 50}),
        ({"stop_sequences": ["a", ""]}, {"stop": ["a"]}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required", "parallel_tool_calls": None}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True}},
            {"tool_choice": {"name": "f"}, "parallel_tool_calls": False},
        ),
        (
            {"tools": [{"name": "f", "input_schema": SCHEMA, "strict": True}]},
            {"tools": [{"name": "f", "description": "", "parameters": SCHEMA, "strict": True}]},
        ),
        ({}, {"reasoning_effort": None, "grammar": None, "user": None}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"reasoning_effort": "medium"}),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, {"reasoning_effort": "max"}),
        ({"thinking": {"type": "adaptive"}, "reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            {"reasoning_effort": "none"},
        ),
        ({"output_config": {"format": FORMAT}}, {"grammar": {"type": "json", "value": SCHEMA}}),
        ({"output_format": FORMAT}, {"grammar": {"type": "json", "value": SCHEMA}}),
        ({"metadata": {"user_id": "ada"}}, {"user": "ada", "metadata": {"user_id": "ada"}}),
    ],
)
def test_fields_become_our_options(fields, options):
    ours = submission(**fields).options
    assert {name: ours.get(name) for name in options} == options


def test_long_user_ids_stay_apart():
    users = {submission(metadata={"user_id": "x" * 500 + end}).options["user"] for end in "ab"}
    assert [len(name) for name in users] == [64, 64]


def test_unknown_fields_are_listed_and_those_for_anthropics_cache_are_not():
    body = BODY | {
        **CACHED,
        "context_management": {"edits": []},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "tools": [{"name": "f", "input_schema": SCHEMA, "defer_loading": True, **CACHED}],
        "messages": [user(text("Hi") | CACHED | {"citations": [], "colour": "red"})],
    }
    assert sorted(MessageBody.read(body).dropped_options) == [
        "context_management",
        "messages.content.colour",
        "thinking.budget_tokens",
        "tools.defer_loading",
    ]


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"max_tokens": None}, "max_tokens", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role", "assistant"),
        ({"messages": [{"role": "user"}]}, "messages.0.content", "required"),
        ({"messages": [user("Hi")]}, "messages.0.content.0", "with a type"),
        ({"messages": [user({"type": "text"})]}, "messages.0.content.0.text", "required"),
        (
            {"messages": [user(text("a"), {"type": "container_upload"})]},
            "messages.0.content.1",
            "container_up",
        ),
        ({"messages": [user(result("a", content=[use("b")]))]}, "messages.0.content.0.content.0", "tool_use"),
        ({"messages": [user(use("a"))]}, "messages.0.content.0", "only the assistant"),
        ({"messages": [assistant(result("a")), *HI]}, "messages.0.content.0", "only text"),
        ({"messages": [assistant(use("a") | {"input": "{}"})]}, "messages.0.content.0.input", "dictionary"),
        ({"messages": [assistant(*[use("a")] * 8193), *HI]}, "messages", "8192 calls"),
        ({"messages": [*HI, assistant(text("{"))]}, "messages.1", "prefill"),
        (
            {"messages": [user({"type": "image", "source": {"type": "file", "file_id": "f"}})]},
            "messages.0.content.0.source.file_id",
            "no files",
        ),
        ({"system": [{"type": "image"}]}, "system.0.type", "text"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools.0.type", "web_search_20250305"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name", "required"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema", "required"),
        ({"stop_sequences": ["a"], "stop": ["b"]}, "stop", "another name"),
        ({"metadata": {"user_id": 5}}, "metadata.user_id", "string"),
        ({"mcp_servers": [{"url": "x"}]}, "mcp_servers", "plugins"),
        ({"thread": {"type": "continue"}}, "thread", "whole chat"),
        ({"response_format": {"type": "json_object"}}, "response_format", "output_config"),
    ],
)
def test_a_refusal_names_the_field(fields, field, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        submission(**fields)
    assert refusal.value.field == field


def test_a_count_needs_no_budget_and_may_end_with_the_assistant():
    count = CountBody.read({"messages": [*HI, assistant(text("Hello"))], "stream": True}).submission()
    assert (count.options["count_only"], count.options["deadline"], count.stream) == (True, 30, False)
