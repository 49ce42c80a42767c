"""Each format is found from its template, and read alike however its text is split."""

import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.families import ALL_FAMILIES, FAMILIES, MARKER, THINKING_FAMILIES, cut
from worker.interface import Token
from worker.prompting.formats import calls as call_reading
from worker.prompting.formats import responses
from worker.prompting.formats.known import CALL_SYNTAXES, THOUGHT_SYNTAXES
from worker.prompting.formats.responses import ResponseFormat, ResponseReader
from worker.protocol import Message, ToolDefinition

each_family = pytest.mark.parametrize("family", ALL_FAMILIES.values(), ids=ALL_FAMILIES)
each_thinker = pytest.mark.parametrize("family", THINKING_FAMILIES.values(), ids=THINKING_FAMILIES)

SAVE = ToolDefinition(
    name="files.save-as",
    parameters={
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "code": {"$ref": "#/$defs/code"},
            "count": {"type": "integer"},
            "force": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
            "options": {"type": "object"},
        },
        "$defs": {"code": {"enum": ["007", "12"]}},
    },
)
TIDE = ("tide", {"port": "Cork"})


def new_reader(family):
    template = family.template
    opening = template.format.opening_in(template.text([Message(role="user", content="Hi")]))
    return ResponseReader(template.format, opening=opening, tools=[SAVE])


def read_tokens(reader, tokens):
    parts = [reader.feed(token.text, special=token.special) for token in tokens] + [reader.finish()]
    calls = [(call.name, json.loads(call.arguments or "null")) for call in reader.calls]
    return "".join(answer for answer, _ in parts), "".join(thought for _, thought in parts), calls


def read(family, text, *, special=True):
    """The answer, the reasoning and the calls, which must be the same for any split."""
    whole = new_reader(family)
    splits = [cut(text, Random(seed)) for seed in range(4)] + [cut(text, Random(0), special=special)]
    answer, thought = map("".join, zip(whole.feed(text, special=False), whole.finish(), strict=True))
    result = answer, thought, [(call.name, json.loads(call.arguments or "null")) for call in whole.calls]
    assert [read_tokens(new_reader(family), tokens) for tokens in splits] == [result] * len(splits)
    return result


@pytest.mark.parametrize("name", FAMILIES)
def test_the_format_is_found_from_the_template(name):
    assert FAMILIES[name].template.format.name == name


def test_every_known_syntax_has_a_family():
    assert {name.rpartition("+")[2] for name in FAMILIES} == set(CALL_SYNTAXES)


@pytest.mark.parametrize("syntax", CALL_SYNTAXES.values(), ids=CALL_SYNTAXES)
def test_a_syntax_reads_its_own_example_also_after_its_lead(syntax):
    for opening in ("", syntax.lead):
        reader = ResponseReader(ResponseFormat(calls=syntax), opening=opening)
        tokens = cut(syntax.example.removeprefix(opening), Random(0))
        assert read_tokens(reader, tokens) == ("", "", [("tool_name", {"argument_name": "value"})])


@each_family
def test_several_calls_with_nested_and_multi_line_arguments_keep_their_types(family):
    arguments = {
        "text": "  def f():\n\treturn 'it\\'s' + \"🙂\"\n\n",
        "code": "12",
        "count": -3,
        "force": True,
        "options": {"sizes": [1, 2.5, None], "to": {"a b": "c, d: [e]"}},
    }
    calls = [(SAVE.name, arguments), ("now", {}), (SAVE.name, {"text": "true", "force": None}), TIDE]
    assert read(family, family.writes("", *calls)) == ("", "", calls)


@each_family
def test_a_string_may_hold_the_formats_own_markers(family):
    markers = [it for it in MARKER.findall(family.writes("", TIDE, thought="Hm")) if it != '<|"|>']
    call = (SAVE.name, {"text": "Write " + " or ".join(markers) + " there."})
    assert read(family, family.writes("", call, TIDE)) == ("", "", [call, TIDE])


@each_family
def test_text_before_a_call_is_the_answer(family):
    text = "Let me look. " if family.has_text_before_calls else ""
    assert read(family, family.writes(text, TIDE)) == (text, "", [TIDE])


@each_family
@pytest.mark.parametrize(
    "text", ['{"name": "tide", "height": 3}', '[{"name": "Ann"}]', "[1, f(x)]", "a < b <tool [TOOL to=", "{"]
)
def test_an_answer_that_looks_a_little_like_a_call_is_an_answer(family, text):
    assert read(family, family.writes(text)) == (text, "", [])


@each_thinker
def test_a_thought_is_apart_and_a_call_in_it_is_no_call(family):
    considered = family.writes("", TIDE).removeprefix(family.thought[1])
    thought = f"Maybe {considered.strip()} helps.\n\nNo."
    assert read(family, family.writes("42", thought=thought), special=False) == ("42", thought, [])
    assert read(family, family.writes("", TIDE, thought="Six sevens.")) == ("", "Six sevens.", [TIDE])


def test_a_thoughts_marker_later_in_an_answer_is_text():
    text = "Models write <think> and </think> around a thought."
    assert read(FAMILIES["think+hermes"], text, special=False) == (text, "", [])


@each_family
def test_a_call_that_is_cut_short_is_unreadable_and_never_shown(family):
    text = family.writes("", (SAVE.name, {"text": "one two"}))
    assert read(family, text[: text.index("two")]) == ("", "", [("", None)])


@pytest.mark.parametrize(
    "name", ["think+hermes", "think+qwen-xml", "kimi", "gemma4-thought+gemma4", "mistral"]
)
def test_an_unreadable_call_among_sound_ones_keeps_its_place(name):
    family = FAMILIES[name]
    text = family.writes("", TIDE, ("tide", {"broken": "x"}), TIDE)
    for sound, broken in (('"broken":', "broken"), ("<parameter=broken>", "broken"), ("broken:", "broken ")):
        text = text.replace(sound, broken)
    assert read(family, text) == ("", "", [TIDE, ("", None), TIDE])


@pytest.mark.parametrize("name", ["think+qwen-xml", "think+glm"])
def test_a_missing_closing_tag_never_makes_one_value_of_two(name):
    family = FAMILIES[name]
    value_end = family.template.format.calls.body.value_end
    two_arguments = family.writes("", ("tide", {"port": "Cork", "days": 3}))
    assert read(family, two_arguments.replace(value_end, "", 1)) == ("", "", [("", None)])
    two_calls = family.writes("", TIDE, TIDE)
    assert read(family, two_calls.replace(value_end, "", 1)) == ("", "", [("", None), TIDE])


@pytest.mark.parametrize("name", ["think+hermes", "think+glm", "think+qwen-xml", "mistral-json", "mistral"])
def test_a_sentence_that_mentions_a_calls_marker_is_no_call(name):
    family = FAMILIES[name]
    marker = family.template.format.calls.starts[0]
    text = f"The tag `{marker}` opens one. Use {marker} tide"
    assert read(family, family.writes(text), special=False) == (text, "", [])


def test_where_special_tokens_mark_a_thought_its_text_may_spell_them_and_it_may_follow_the_answer():
    opens, closes = (Token(text=it, special=True) for it in ("[THINK]", "[/THINK]"))
    tokens = [
        Token(text="So. "),
        opens,
        *cut("It ends in [/THINK] here.", Random(0)),
        closes,
        Token(text="42"),
    ]
    reader = new_reader(FAMILIES["mistral-think+mistral"])
    assert read_tokens(reader, tokens) == ("So. 42", "It ends in [/THINK] here.", [])


def test_an_answer_keeps_its_indentation_after_a_thought():
    assert read(FAMILIES["think+hermes"], "<think>Hm</think>\n\n    pass") == ("    pass", "Hm", [])


def test_a_model_that_calls_inside_its_thought_is_heard():
    format = ResponseFormat(thought=THOUGHT_SYNTAXES["apertus"], calls=CALL_SYNTAXES["hermes"])
    tokens = cut("<|inner_prefix|>Hm." + FAMILIES["think+hermes"].writes("", TIDE), Random(0))
    assert read_tokens(ResponseReader(format), tokens) == ("", "Hm.", [TIDE])


def test_a_model_that_calls_without_end_is_stopped():
    family = FAMILIES["think+hermes"]
    reader = new_reader(family)
    for _ in range(1000):
        reader.feed(family.writes("", TIDE), special=False)
    assert reader.done


def test_a_second_call_may_follow_a_few_words_but_not_a_made_up_result():
    family = FAMILIES["think+hermes"]
    call = family.writes("", TIDE)
    assert read(family, f"{call} and also {call}")[2] == [TIDE, TIDE]
    assert read(family, f"{call}<tool_response>High</tool_response>{call}")[2] == [TIDE]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (' to=functions.tide<|channel|>commentary json<|message|>{"port": "Cork"}', ("", "", [TIDE])),
        (
            "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant<|channel|>analysis"
            ' to=functions.tide<|constrain|>json<|message|>{"port": "Cork"}<|call|>',
            ("Looking.", "", [TIDE]),
        ),
        ("<|channel|>final <|constrain|>JSON<|message|>{}<|return|>", ("{}", "", [])),
        ("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>fin", ("", "Hm", [])),
    ],
)
def test_harmony_has_several_spellings_of_a_header(text, expected):
    assert read(FAMILIES["harmony-analysis+harmony"], text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "<think>" + " " * 200_000,
        "<tool_call>" * 20_000,
        '<tool_call>{"name": "a", "arguments": {"b": "' + "</tool_call>" * 20_000,
        "<tool_call>" + "[" * 200_000,
    ],
    ids=range(4),
)
def test_the_text_that_is_searched_is_linear_in_the_text_that_is_fed(text, monkeypatch):
    searched = []
    first_markup, read_calls = ResponseReader._first_markup, call_reading.read_calls
    monkeypatch.setattr(
        responses, "read_calls", lambda it, *rest: searched.append(len(it)) or read_calls(it, *rest)
    )
    monkeypatch.setattr(
        ResponseReader,
        "_first_markup",
        lambda self, it, *rest: searched.append(len(it)) or first_markup(self, it, *rest),
    )
    read_tokens(new_reader(FAMILIES["think+hermes"]), cut(text, Random(0))[:20_000])
    assert sum(searched) < 8 * len(text)


def fragments_of(family):
    """Pieces of the family's own markup, and of what surrounds it."""
    turn = family.writes("", (SAVE.name, {"text": "a", "count": 1}), thought="Hm") + family.writes("b")
    own = [piece for piece in MARKER.sub(lambda tag: f"\0{tag[0]}\0", turn).split("\0") if piece]
    return [*own, turn, *" \n{}[]()\"',:=<>\\x1", "\\u", "\\ud800", "\\U99999999", "1e999", "<tool_response>"]


@st.composite
def garbled(draw):
    family = draw(st.sampled_from(list(ALL_FAMILIES.values())))
    return family, "".join(draw(st.lists(st.sampled_from(fragments_of(family)), max_size=25)))


@given(garbled())
@settings(max_examples=400)
def test_any_jumble_of_markup_is_read_without_an_error_and_alike_for_any_split(case):
    family, text = case
    answer, thought, _ = read(family, text, special=False)
    assert len(answer) + len(thought) <= len(text)
