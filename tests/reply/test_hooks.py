import asyncio
from types import SimpleNamespace

import pytest

from harness.tool_scripts import call, pieces, turns
from tests.support.replies import Script, answer, request, taken_over
from worker.errors import Refusal
from worker.interface import Token
from worker.plugins.base import Hooks, Rewrite
from worker.protocol import Message, RewrittenPromptResponse, ToolCallResponse, ToolResultResponse
from worker.reply import hooks as running

STAGES = ["before_prompt", "before_call", "after_call", "on_text"]
CALLING = turns(call(city="Oslo"), "Done.")


def hook(stage, function, name="guard"):
    async def run(*arguments):
        return function(*arguments)

    return SimpleNamespace(name=name, **{stage: run})


def only(stage, function):
    return Hooks(**{stage: [hook(stage, function)]})


def raising(error):
    def fail(*arguments):
        raise error

    return fail


async def test_prompt_hooks_run_in_order_and_a_takeover_reuses_their_rewrites():
    runs = []

    def adding(word):
        def rewrite(context):
            runs.append(word)
            return Rewrite([Message(role="user", content=f"{context.input[0].content} {word}")])

        return hook("before_prompt", rewrite, word)

    for after in range(1, 5):
        runs.clear()
        backend = Script(["a", "b"])
        job = await taken_over(
            request(), backend, after=after, hooks=Hooks(before_prompt=[adding("x"), adding("y")])
        )
        assert (runs, len(job.of(RewrittenPromptResponse))) == (["x", "y"], 2)
        assert "Hi x y" in backend.requests[-1].inputs


async def test_call_hooks_rewrite_the_arguments_and_the_result_before_they_are_logged(weather):
    both = Hooks(
        before_call=[hook("before_call", lambda call, context: {"city": "Bergen"})],
        after_call=[hook("after_call", lambda call, result, context: result.upper())],
    )
    job = await answer(request(plugins=["weather"]), Script(CALLING), toolbox=weather, hooks=both)
    assert job.of(ToolCallResponse)[0].call.arguments == {"city": "Bergen"}
    assert job.of(ToolResultResponse)[0].content == "SUNNY IN BERGEN"


async def test_a_refused_call_never_runs_even_after_a_takeover(weather):
    weather.configure(idempotent=True)
    parts = {"toolbox": weather, "hooks": only("before_call", raising(Refusal("Not there.")))}
    whole = await answer(request(plugins=["weather"]), Script(CALLING), **parts)
    after = whole.events.index(whole.of(ToolCallResponse)[0]) + 1
    job = await taken_over(request(plugins=["weather"]), Script(CALLING), after=after, **parts)
    assert (weather.runs, job.of(ToolResultResponse)[0].content) == ([], "Error: Not there.")
    assert job.final == whole.final


async def test_a_text_hook_sees_whole_sentences_once_however_the_reply_is_cut():
    redact = only("on_text", lambda text, *_: text.replace("password", "***"))
    model = [Token(text="A password? ", reasoning=True), *pieces("The password is set. Another password")]
    whole = await answer(request(), Script(model), hooks=redact)
    assert (whole.shown, whole.final.reasoning) == (["The *** is set. ", "Another ***"], "A ***? ")
    for after in range(1, len(whole.events)):
        assert (await taken_over(request(), Script(model), after=after, hooks=redact)).final == whole.final


async def test_text_without_an_end_of_sentence_still_streams():
    job = await answer(request(), Script(["word "] * 200), hooks=only("on_text", lambda text, *_: None))
    assert len(job.shown) == 3


@pytest.mark.parametrize("stage", ["before_prompt", "on_text"])
async def test_a_refusal_ends_the_reply_with_its_message(stage):
    final = (await answer(request(), Script(["Bad."]), hooks=only(stage, raising(Refusal("No."))))).final
    assert (final.code, final.error, final.text, final.retryable) == ("refused", "No.", "", False)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "behaviour", [raising(KeyError("secret")), lambda *_: 42], ids=["raises", "wrong type"]
)
async def test_a_hook_that_fails_blocks_the_reply(weather, stage, behaviour):
    job = await answer(
        request(plugins=["weather"]), Script(CALLING), toolbox=weather, hooks=only(stage, behaviour)
    )
    assert (job.final.code, job.final.text) == ("hook_failed", "")
    assert "secret" not in job.final.error


async def test_a_hook_that_hangs_blocks_the_reply(monkeypatch):
    monkeypatch.setattr(running, "HOOK_TIMEOUT", 0.01)
    hanging = SimpleNamespace(name="slow", before_prompt=lambda context: asyncio.Event().wait())
    assert (
        await answer(request(), Script(["a"]), hooks=Hooks(before_prompt=[hanging]))
    ).final.code == "hook_failed"


async def test_a_prompt_that_passed_its_hooks_is_not_judged_again_after_a_takeover():
    runs = []
    await taken_over(request(), Script(["a", "b"]), after=2, hooks=only("before_prompt", runs.append))
    assert len(runs) == 1


async def test_an_edit_in_place_is_logged_like_a_rewrite():
    retrieve = only(
        "before_prompt", lambda context: context.input.insert(0, Message(role="system", content="Fact"))
    )
    backend = Script(["a", "b"])
    job = await taken_over(request(), backend, after=3, hooks=retrieve)
    assert (len(job.request.input), backend.requests[-1].inputs.count("Fact")) == (1, 1)


@pytest.mark.parametrize("answer_tokens", [[], ["Yes. ", "Sure"]])
async def test_the_last_sentence_of_reasoning_comes_before_the_answer_and_survives_any_cut(answer_tokens):
    model, hooks = (
        [Token(text="I think so", reasoning=True), *answer_tokens],
        only("on_text", lambda *_: None),
    )
    whole = await answer(request(), Script(model), hooks=hooks)
    assert [event.text for event in whole.events[1:-1] if event.text] == ["I think so", *answer_tokens]
    for after in range(1, len(whole.events)):
        assert (await taken_over(request(), Script(model), after=after, hooks=hooks)).final == whole.final
