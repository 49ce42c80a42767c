"""Where the worker writes the prompt, stops, grammars and calls come after a model's thought."""

import json
from random import Random
from types import SimpleNamespace

import pytest

from harness.models import SMOLLM
from tests.support import tokenizers
from tests.support.families import ALL_FAMILIES, FAMILIES, THINKING_FAMILIES, cut, template_of
from tests.support.replies import MemoryJob, Script, answer, request, taken_over
from worker.errors import StreamBroken
from worker.interface import Token
from worker.plugins.base import Hooks
from worker.protocol import AttemptStarted, ReasoningResponse, ResetResponse, ToolResultResponse, requirements

each_family = pytest.mark.parametrize("family", ALL_FAMILIES.values(), ids=ALL_FAMILIES)
each_thinker = pytest.mark.parametrize("family", THINKING_FAMILIES.values(), ids=THINKING_FAMILIES)
# Cutting at every token is slow, so it is done for one family of each kind.
_CUT = ("think+qwen-xml", "harmony-analysis+harmony", "mistral-think+mistral", "llama3")
_CUT_TEMPLATES = [FAMILIES[name].template for name in _CUT]
HERMES = FAMILIES["think+hermes"]
GRAMMAR = {"type": "json", "value": {"type": "object", "properties": {"n": {"type": "integer"}}}}
TIDE, CORK = {"name": "tide"}, ("tide", {"port": "Cork"})
THOUGHT, FITTING = "Six sevens.", '{"n": 42}'
BARE_CALL = json.dumps({"name": "tide", "arguments": {"port": "Cork"}})


def model(free, constrained=FITTING, *, special=False, way="ids", **options):
    """A backend with grammars, whose model writes one text without a grammar and the other under one."""

    def write(sent):
        text = constrained if sent.parameters.grammar else free(sent) if callable(free) else free
        return cut(text, Random(1), special=special)

    return Script(write, way, ("grammar",), **options)


def calls_of(final):
    return [(call.name, call.arguments) for call in final.tool_calls]


async def undisturbed_and_cut_anywhere(job, new_backend, **parts):
    """The final event, which has to be the same after a death or a broken stream."""
    whole = await answer(job, new_backend(), **parts)
    is_cut = parts["template"] in _CUT_TEMPLATES or "hooks" in parts
    for after in range(1, len(whole.events)) if is_cut else [len(whole.events) // 2]:
        broken = new_backend()
        broken.faults = [(after - 1, StreamBroken("cut"))] * 2
        for other in (
            await taken_over(job, new_backend(), after=after, **parts),
            await answer(job, broken, **parts),
        ):
            assert (other.final, other.of(ResetResponse)) == (whole.final, [])
            assert "".join(event.text for event in other.of(ReasoningResponse)) == whole.final.reasoning
    return whole.final


@each_thinker
@pytest.mark.parametrize(("way", "special"), [("ids", True), ("text", False), (None, True)])
async def test_a_thought_a_stop_and_a_call_survive_a_cut_at_any_token(family, way, special):
    for text, expected in [
        (family.writes("42 sevens", thought=THOUGHT), ("42 ", [])),
        (family.writes("", CORK, thought=THOUGHT), ("", [CORK])),
    ]:
        job = request(tools=[TIDE], stop=["seven", "Cork", "</think>"])
        final = await undisturbed_and_cut_anywhere(
            job, lambda text=text: model(text, special=special, way=way), template=family.template
        )
        assert (final.reasoning, final.text, calls_of(final)) == (THOUGHT, *expected)
        assert 0 < final.usage.reasoning_tokens < final.usage.completion_tokens


@each_thinker
@pytest.mark.parametrize("special", [False, True])
async def test_a_grammar_starts_after_the_thought_wherever_the_pass_is_cut(family, special):
    free = family.writes("It is 42.", thought=THOUGHT)
    job, backend = request(grammar=GRAMMAR), model(free, special=special)
    final = await undisturbed_and_cut_anywhere(
        job, lambda: model(free, special=special), template=family.template
    )
    assert (final.reasoning, final.text) == (THOUGHT, FITTING)
    await answer(job, backend, template=family.template)
    first, second = backend.requests
    assert (first.parameters.grammar, second.parameters.grammar) == (None, job.parameters.grammar)
    assert second.inputs.split() == (first.inputs + free.partition("It is")[0]).split()


async def test_a_backend_that_takes_ids_gets_the_thought_as_ids_and_continues_the_grammar():
    template = template_of(HERMES.source, tokenizers.plain(SMOLLM))
    backend = model(HERMES.writes("No.", thought=THOUGHT), input="ids", limits={"continues_grammar": True})
    whole = await answer(request(grammar=GRAMMAR), backend, template=template)
    job = await answer(MemoryJob(whole.request, whole.events[:-3]), backend, template=template)
    last = backend.requests[-1]
    assert (job.final, job.final.usage.prompt_tokens) == (whole.final, len(backend.requests[0].inputs))
    assert template.decode(last.inputs).endswith(f"assistant\n<think>\n{THOUGHT}\n</think>\n\n")
    assert last.generated_text
    assert FITTING.startswith(last.generated_text)


@pytest.mark.parametrize(
    ("free", "reasoning", "ending"),
    [("It is 42.", "", "assistant\n"), ("", "", "assistant\n"), ("<think>Hm", "Hm", "<think>Hm</think>\n\n")],
)
async def test_a_model_that_does_not_think_or_stops_in_its_thought_still_answers(free, reasoning, ending):
    backend = model(free)
    final = (await answer(request(grammar=GRAMMAR), backend, template=HERMES.template)).final
    assert (final.reasoning, final.text, backend.requests[1].inputs.endswith(ending)) == (
        reasoning,
        FITTING,
        True,
    )


async def test_with_thinking_turned_off_the_grammar_applies_at_once():
    backend, template = model("unused"), FAMILIES["think+qwen-xml"].template
    job = await answer(request(grammar=GRAMMAR, reasoning_effort="none"), backend, template=template)
    assert (job.final.text, len(backend.requests)) == (FITTING, 1)


@pytest.mark.parametrize("budget", range(1, 12))
async def test_the_budget_covers_the_thought_and_the_answer(budget):
    backend = model(HERMES.writes("No.", thought=THOUGHT))
    final = (
        await answer(request(grammar=GRAMMAR, max_new_tokens=budget), backend, template=HERMES.template)
    ).final
    assert (THOUGHT.startswith(final.reasoning), FITTING.startswith(final.text)) == (True, True)
    assert final.usage.completion_tokens == budget or (final.text, final.finish_reason) == (
        FITTING,
        "eos_token",
    )


async def test_hooks_see_all_of_a_thought_that_a_grammar_follows():
    async def on_text(text, request, context):
        return text.upper()

    parts = {
        "template": HERMES.template,
        "hooks": Hooks(on_text=[SimpleNamespace(name="h", on_text=on_text)]),
    }
    free = HERMES.writes("No.", thought="One. Two")
    final = await undisturbed_and_cut_anywhere(request(grammar=GRAMMAR), lambda: model(free), **parts)
    assert (final.reasoning, final.text) == ("ONE. TWO", FITTING.upper())


async def test_a_constrained_answer_that_comes_out_differently_starts_the_pass_again():
    free, job = HERMES.writes("No.", thought=THOUGHT), request(grammar=GRAMMAR)
    first = await answer(job, model(free), template=HERMES.template)
    second = await answer(
        MemoryJob(job, first.events[:-3]), model(free, '{ "n": 7}'), template=HERMES.template
    )
    assert (second.final.reasoning, second.final.text, len(second.of(ResetResponse))) == (
        THOUGHT,
        '{ "n": 7}',
        1,
    )


@each_family
async def test_a_required_call_is_made_under_a_grammar_after_any_thought(family):
    free, job = family.writes("No.", thought=THOUGHT), request(tools=[TIDE], tool_choice="required")
    final = await undisturbed_and_cut_anywhere(job, lambda: model(free, BARE_CALL), template=family.template)
    assert (final.reasoning, final.text, calls_of(final)) == (
        THOUGHT if family.thought[0] else "",
        "",
        [CORK],
    )


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
async def test_without_grammars_a_required_call_is_begun_after_any_thought(family):
    syntax = family.template.format.calls

    def write(sent):
        is_led = sent.inputs.endswith(syntax.lead)
        return [syntax.example.removeprefix(syntax.lead) if is_led else family.writes("No.", thought=THOUGHT)]

    job = request(tools=[{"name": "tool_name"}], tool_choice="required")
    final = (await answer(job, Script(write), template=family.template)).final
    assert (final.text, calls_of(final)) == ("", [("tool_name", {"argument_name": "value"})])
    assert final.reasoning == (THOUGHT if family.thought[0] else "")


@each_family
async def test_with_tools_and_a_grammar_the_reply_is_a_call_or_an_answer_that_fits(family):
    preamble, job = "Let me look. " * family.has_text_before_calls, request(tools=[TIDE], grammar=GRAMMAR)
    for free, expected in [
        (family.writes(preamble, CORK, thought=THOUGHT), ("", [CORK])),
        (family.writes("It is 42.", thought=THOUGHT), (FITTING, [])),
    ]:
        final = await undisturbed_and_cut_anywhere(
            job, lambda free=free: model(free), template=family.template
        )
        assert (final.text, calls_of(final)) == expected


@pytest.mark.parametrize("form", ["text", "messages"])
async def test_in_our_tool_format_a_tool_runs_and_then_the_answer_fits(weather, form):
    call = 'Looking. <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    backend = model(lambda sent: "Sunny. " * 500 if "Sunny" in str(sent.inputs) else call, input=form)
    job = await answer(
        request(plugins=["weather"], grammar=GRAMMAR, max_new_tokens=99), backend, toolbox=weather
    )
    assert (job.final.text, len(weather.runs), job.final.finish_reason) == (FITTING, 1, "eos_token")


@each_family
async def test_a_call_that_cannot_be_read_goes_back_to_the_model_as_an_error(family):
    broken = family.writes("", CORK).partition("Cork")[0]
    backend = model(lambda sent: family.writes("Sorry.") if "could not be read" in sent.inputs else broken)
    job = await answer(request(tools=[TIDE]), backend, template=family.template)
    assert (job.final.text, [result.failed for result in job.of(ToolResultResponse)]) == ("Sorry.", [True])


async def test_a_marker_that_the_model_copies_from_its_prompt_comes_back_whole():
    text = "<s>old</s> and </think>"

    def copy(sent):
        seen = sent.inputs.partition("Fix: ")[2].partition("<|over|>")[0]
        assert seen != text
        return list(HERMES.writes(seen, ("tide", {"port": seen})))

    final = (
        await answer(request(f"Fix: {text}", tools=[TIDE]), Script(copy), template=HERMES.template)
    ).final
    assert (final.text, calls_of(final)) == (text, [("tide", {"port": text})])


async def test_a_call_and_nothing_else_where_no_tool_is_on_offer_is_an_error():
    family = FAMILIES["harmony-analysis+harmony"]
    job = await answer(request(), model(family.writes("", CORK, thought=THOUGHT)), template=family.template)
    assert job.final.code == "no_answer"


async def test_a_backend_is_told_which_special_tokens_to_keep():
    backend = Script(["Hi"])
    await answer(request(tools=[TIDE]), backend, template=FAMILIES["mistral-think+mistral"].template)
    assert {"[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"} <= set(backend.requests[0].markers)


async def test_only_a_log_that_the_first_release_would_misread_requires_a_later_worker():
    async def required(job, **parts):
        [attempt, *_] = (await answer(job, model("Hi"), **parts)).of(AttemptStarted)
        return requirements.of_event(attempt)

    assert await required(request(tools=[TIDE])) == await required(request(grammar=GRAMMAR)) == set()
    assert set() < await required(request(), template=HERMES.template) <= requirements.met_by_worker([])
    assert await required(request(tools=[TIDE]), template=FAMILIES["kimi"].template)
    assert await required(request(tools=[TIDE], grammar=GRAMMAR))


@pytest.mark.parametrize(
    ("tokens", "resets"), [(["<think>", "Hm", "</think>", "4", "2"], 1), (["4", "", "2"], 0)]
)
async def test_a_pass_that_a_worker_showed_with_its_markup_is_retracted(tokens, resets):
    first = await answer(MemoryJob(request(), dies_after=3), Script(tokens))
    job = await answer(MemoryJob(request(), first.events), Script(tokens), template=HERMES.template)
    assert (job.final.text, len(job.of(ResetResponse))) == ("42", resets)


async def test_a_replay_that_lacks_the_logged_marker_is_not_taken_for_a_thought():
    thinker = Script([Token(text="<think>", special=True), "Hm"], None)
    job = await taken_over(
        request(), thinker, after=2, successor=Script(["42"], None), template=HERMES.template
    )
    assert (job.final.text, job.final.reasoning) == ("42", "")
