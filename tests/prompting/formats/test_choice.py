"""Which format is taken: the operator's, the checkpoint's, the template's, or ours."""

import copy
import json
from random import Random

import pytest

from harness.models import SMOLLM
from tests.prompting.formats.test_responses import SAVE, read_tokens
from tests.support import tokenizers
from tests.support.families import FAMILIES, cut, template_of
from tests.support.replies import Script, answer, request
from worker.errors import ConfigError
from worker.prompting.formats.choice import choose_format
from worker.prompting.formats.responses import ResponseFormat, ResponseReader
from worker.prompting.template import ChatTemplate

HERMES = FAMILIES["think+hermes"].source
PLAIN = "{% for m in messages %}<|role|>{{ m.role }} {{ m.content }}<|over|>{% endfor %}<|role|>assistant "
LOOKUP = {"name": "lookup", "parameters": {"type": "object", "properties": {"id": {"type": "integer"}}}}
XML_RESPONSES = {
    "start_anchor": "<|role|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {
            "open_pattern": r"\s*<do (?P<name>[^>]+)>",
            "close": "</do>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</\1>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|over|>"},
    },
}
ONLY_LOOKS_AHEAD = {
    "start_anchor": "\0",
    "fields": {"thinking": {"open_pattern": r"(?=[\s\S]*?</think>)", "close": "</think>"}, "content": {}},
}


def with_own(responses):
    tokenizer = copy.copy(tokenizers.plain(SMOLLM))
    tokenizer.response_template = responses
    return tokenizer


@pytest.mark.parametrize(
    ("own", "choice", "name", "origin"),
    [
        (None, None, "think+hermes", "the chat template"),
        (XML_RESPONSES, None, "response-template+response-template", "the checkpoint"),
        (XML_RESPONSES, "mistral, mistral-think", "mistral-think+mistral", "--response-template"),
        (ONLY_LOOKS_AHEAD, None, "think+hermes", "the checkpoint"),
        (None, "glm", "think+glm", "--response-template"),
        (None, "prompted,no-reasoning", "", "--response-template"),
    ],
)
def test_the_operator_wins_over_the_checkpoint_and_that_over_the_template(own, choice, name, origin):
    template = template_of(HERMES, with_own(own), choice)
    assert (template.format.name, template.description.endswith(f"going by {origin}.")) == (name, True)


def test_a_response_template_in_a_file_is_read_with_typed_arguments(tmp_path):
    (tmp_path / "responses.json").write_text(json.dumps(XML_RESPONSES))
    template = template_of(HERMES, None, str(tmp_path / "responses.json"))
    call = f"\n<do {SAVE.name}><text>7</text><count>7</count></do>"
    tokens = cut(f"<hm>Hm.</hm>So.{call}{call}<|over|>", Random(0))
    assert read_tokens(ResponseReader(template.format, tools=[SAVE]), tokens) == (
        "So.",
        "Hm.",
        [(SAVE.name, {"text": "7", "count": 7})] * 2,
    )


def test_a_checkpoints_call_may_hold_its_closing_marker():
    reader = ResponseReader(ChatTemplate(tokenizers.knowing_tools()).format)
    tokens = cut('<|call|>{"name": "a", "arguments": {"b": "<|done|>"}}<|done|>', Random(0), special=True)
    assert read_tokens(reader, tokens) == ("", "", [("a", {"b": "<|done|>"})])


def test_a_response_template_may_look_ahead_and_end_a_call_with_the_end_token():
    call = {
        "open_pattern": r'\{"use": "(?P<name>\w+)", "with":',
        "close_pattern": r"\}<\|over\|>",
        "content": "json",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    thought = {"open_pattern": r"(?:<hm>\n?)?(?=[\s\S]*?</hm>)", "close_pattern": r"</hm>\s*"}
    own = {"start_anchor": "\0", "fields": {"reasoning_content": thought, "tool_calls": call, "content": {}}}
    format = template_of(PLAIN, with_own(own)).format
    for ending in ("<|over|>", ""):
        tokens = cut('<hm>Hm.</hm>\n{"use": "a", "with": {"b": {}}}' + ending, Random(0), special=True)
        assert read_tokens(ResponseReader(format), tokens) == ("", "Hm.", [("a", {"b": {}})])
    assert format.finished_thought("", "<hm>Hm") == "<hm>Hm</hm>"


@pytest.mark.parametrize("content", [None, "{", "[]", '{"fields": {"content": {"colour": 1}}}'])
def test_a_response_template_that_cannot_work_is_refused_at_start(tmp_path, content):
    if content:
        (tmp_path / "responses.json").write_text(content)
    with pytest.raises(ConfigError, match="--response-template"):
        template_of(HERMES, None, str(tmp_path / "responses.json"))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (PLAIN, ""),
        ("Think in <think></think> tags." + PLAIN, "think"),
        ("{% if tools %}{{ tools }} Write <|tool_call|> and a list.{% endif %}" + PLAIN, "granite"),
        ("{% if tools %}List of tools: {{ tools }}{% endif %}" + PLAIN, "lfm2"),
        ("{% if tools %}{{ tools }} Call them somehow.{% endif %}" + PLAIN, ""),
    ],
)
def test_a_template_that_shows_no_thought_or_call_may_still_tell_of_them(source, name):
    assert template_of(source).format.name == name


def test_a_thoughts_token_in_the_vocabulary_tells_too():
    tokenizer = copy.deepcopy(tokenizers.plain(SMOLLM))
    tokenizer.add_tokens(["<think>", "</think>"])
    assert ChatTemplate(tokenizer, "chatml").format.name == "think"


async def test_in_our_tool_format_the_models_reasoning_is_still_read():
    call = '<tool_call>{"name": "lookup", "arguments": {"id": %d}}</tool_call>'
    backend = Script(cut(f"<think>Not {call % 1}.</think>{call % 2}", Random(0)))
    template = template_of("Think in <think></think> tags." + PLAIN)
    final = (await answer(request(tools=[LOOKUP]), backend, template=template)).final
    assert (final.reasoning, [call.arguments for call in final.tool_calls]) == (
        f"Not {call % 1}.",
        [{"id": 2}],
    )
    assert "You can use these tools" in backend.requests[0].inputs


@pytest.mark.parametrize(
    "tool_section",
    ["", "{% for tool in tools or [] %}{{ tool.function.parameters.required[0] }}{% endfor %}"],
)
async def test_tools_that_the_template_cannot_show_are_listed_in_the_models_own_syntax(tool_section):
    source = tool_section + FAMILIES["kimi"].source.partition("{% endif %}")[2]
    backend = Script(["Hi"])
    await answer(request(tools=[LOOKUP]), backend, template=template_of(source))
    prompt = backend.requests[0].inputs
    assert ('"name": "lookup"' in prompt, "<|tool_call_begin|>functions.tool_name:0" in prompt) == (
        True,
        True,
    )


def test_a_named_thought_format_leaves_tags_that_the_user_asked_for_in_the_answer():
    reader = ResponseReader(choose_format(ResponseFormat(), None, "think")[0])
    assert reader.feed("<think>Hm</think><answer>42</answer>", special=False) == ("<answer>42</answer>", "Hm")
