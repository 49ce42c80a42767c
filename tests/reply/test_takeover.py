"""A reply that is continued, by the same worker or another, equals the undisturbed one."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cuts import cut_logs, scenarios
from tests.support.replies import MemoryJob, Script, answer, request, taken_over
from worker.errors import ContextOverflow, StreamBroken
from worker.interface import GenerateStreamResponse, StreamDetails, Token
from worker.prompting.template import ChatTemplate
from worker.protocol import ReasoningResponse, ResetResponse, Usage

WAYS = ["ids", "text", None]
THOUGHTS = [Token(text="Hm", reasoning=True), Token(text=".", reasoning=True)]
STORY = ["A", " E", "N", "ough", "", "", "🙂", Token(text="<pad>", special=True), " the", " E", "ND", " no"]


async def assert_any_cut_is_invisible(job, model, way):
    whole = await answer(job, Script(model, way))
    for after in range(1, len(whole.events)):
        continued = await taken_over(job, Script(model, way), after=after)
        broken = await answer(job, Script(model, way, faults=[(after - 1, StreamBroken("cut"))]))
        for other in (continued, broken):
            assert (other.final, other.shown, other.of(ResetResponse)) == (whole.final, whole.shown, [])
            assert other.of(ReasoningResponse) == whole.of(ReasoningResponse)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{}, {"stop": ["END"]}, {"stop": ["END"], "max_new_tokens": 10}])
@pytest.mark.parametrize("thoughts", [[], THOUGHTS], ids=["plain", "reasoning"])
async def test_a_cut_at_any_event_is_invisible(way, options, thoughts):
    await assert_any_cut_is_invisible(request(**options), [*thoughts, *STORY], way)


@given(
    st.lists(st.text("ab", max_size=2), max_size=7).map(lambda tokens: [*tokens, "."]),
    st.lists(st.text("ab", min_size=2, max_size=4), max_size=2),
    st.sampled_from(WAYS),
    st.integers(1, 9),
)
@settings(max_examples=60)
def test_a_cut_is_invisible_for_any_tokens_stops_and_budget(tokens, stops, way, budget):
    asyncio.run(assert_any_cut_is_invisible(request(stop=stops, max_new_tokens=budget), tokens, way))


async def test_a_reply_that_is_complete_in_the_log_needs_no_backend():
    successor = Script([])
    job = await taken_over(request(), Script(["a"]), after=3, successor=successor)
    assert (job.final.text, job.final.finish_reason, successor.requests) == ("a", "eos_token", [])


async def test_the_successor_gets_the_ids_and_the_same_seed():
    backend = Script(["a", "b", "c"])
    await taken_over(request(), backend, after=3)
    first, second = backend.requests
    assert (second.generated_ids, second.parameters) == ([1, 2], first.parameters)


async def test_another_models_ids_are_not_passed_on():
    successor = Script(["a", "b", "c"], fingerprint="other")
    await taken_over(request(), Script(["a", "b", "c"]), after=3, successor=successor)
    assert (successor.requests[0].generated_ids, successor.requests[0].generated_text) == (None, "ab")


async def test_a_replay_may_split_the_text_differently():
    successor = Script(["O", "ne t", "wo three"], None)
    job = await taken_over(request(), Script(["One", " two", " three"]), after=3, successor=successor)
    assert (job.shown, job.of(ResetResponse)) == (["One", " two", " three"], [])


@pytest.mark.parametrize("other", [["One", " more", " time"], ["One"]], ids=["differs", "ends early"])
async def test_a_replay_that_diverges_resets_the_reader(other):
    job = await taken_over(
        request(), Script(["One", " two", " three"]), after=3, successor=Script(other, None)
    )
    assert (job.shown, len(job.of(ResetResponse))) == (other, 1)
    assert job.final.usage.completion_tokens == len(other) + 1


async def test_a_reader_that_cannot_reset_gets_an_error_in_place_of_other_text():
    replies = iter([["One", " two"], ["Other"]])
    backend = Script(lambda _: next(replies), None, faults=[(1, StreamBroken("cut"))])
    job = await answer(MemoryJob(request(), can_reset=False), backend)
    assert (job.final.code, job.final.retryable, job.shown) == ("reply_diverged", True, ["One"])


async def test_divergence_in_text_that_was_never_shown_harms_no_reader():
    replies = iter([["E", "x"], ["Other"]])
    backend = Script(lambda _: next(replies), None, faults=[(1, StreamBroken("cut"))])
    assert (await answer(MemoryJob(request(stop=["END"]), can_reset=False), backend)).final.text == "Other"


async def test_a_backend_that_breaks_after_every_reset_is_given_up():
    counter = iter(range(10**6))
    backend = Script(lambda _: [f"{next(counter)}.", "x"], None, faults=[(1, None)] * 10_000)
    assert (await answer(request(), backend)).final.code == "stream_broken"


async def test_a_refused_continuation_is_replayed():
    successor = Script(["a", "b", "c"], faults=[(0, ContextOverflow("too long"))])
    job = await taken_over(request(), Script(["a", "b", "c"]), after=3, successor=successor)
    assert (job.shown, [len(sent.generated) for sent in successor.requests]) == (["a", "b", "c"], [2, 0])


@pytest.mark.parametrize(("continues_grammar", "generated"), [(False, 0), (True, 2)])
async def test_a_grammar_is_continued_only_by_a_backend_that_can(continues_grammar, generated):
    backend = Script(["a", "b", "c"], options=("grammar",), limits={"continues_grammar": continues_grammar})
    job = await taken_over(request(grammar={"type": "regex", "value": "abc"}), backend, after=3)
    assert (job.final.text, len(backend.requests[1].generated)) == ("abc", generated)


async def test_what_only_the_server_counted_is_in_the_log():
    class Counting(Script):
        def _responses(self, written, request):
            details = StreamDetails(generated_tokens=7, prompt_tokens=11, finish_reason="eos_token")
            return [GenerateStreamResponse(token=Token(text="several tokens"), details=details)]

    job = await taken_over(request(), Counting([]), after=2, successor=Script([]))
    assert job.final.usage == Usage(11, 7)


@given(scenarios)
@settings(max_examples=30)
def test_a_cut_changes_no_answer_that_the_model_would_give_again(scenario):
    whole, *others = [log for log in asyncio.run(cut_logs(scenario)) if log[-1].finish_reason != "cancelled"]
    for log in others:
        if scenario.second_try != "answer":
            assert log[-1].text == whole[-1].text
        if scenario.second_try == "same":
            assert (log[-1], [event for event in log if isinstance(event, ResetResponse)]) == (whole[-1], [])


@pytest.mark.parametrize(("after", "thought", "text"), [(3, "Hm", ""), (6, "Hm.", "A")])
async def test_a_backend_that_can_is_given_the_thought_to_continue(after, thought, text):
    backend = Script([*THOUGHTS, "A", "B"], limits={"continues_reasoning": True})
    job = await taken_over(request(max_new_tokens=10), backend, after=after)
    sent = backend.requests[-1]
    assert ("".join(token.text for token in sent.reasoning), sent.generated_text) == (thought, text)
    assert sent.remaining_tokens == 10 - len(sent.reasoning) - len(sent.generated)
    assert (job.final.reasoning, job.final.text, job.final.usage.completion_tokens) == ("Hm.", "AB", 5)


@pytest.mark.parametrize(("after", "reasoning"), [(1, "Other"), (3, "Hm.")], ids=["thinking", "answering"])
async def test_another_thought_fails_no_reader_whose_answer_is_the_same(after, reasoning):
    tries = iter([[*THOUGHTS, "A", "B"], [Token(text="Other", reasoning=True), "A", "B"]])
    backend = Script(lambda _: next(tries), None, faults=[(after, StreamBroken("cut"))])
    final = (await answer(MemoryJob(request(), can_reset=False), backend)).events[-1]
    assert (final.text, final.reasoning) == ("AB", reasoning)


@pytest.mark.parametrize(("template", "changed"), [("chatml", False), ("oasst", True)])
async def test_a_successor_with_another_prompt_says_so(template, changed, logs):
    first = await answer(MemoryJob(request(), dies_after=2), Script(["a", "b"]))
    job = await answer(
        MemoryJob(request(), first.events), Script(["a", "b"]), template=ChatTemplate(None, template)
    )
    assert (job.final.text, job.final.prompt_changed) == ("ab", changed)
    assert any("a different prompt" in line for line in logs) == changed


@pytest.mark.parametrize(
    ("successor", "after", "changed"),
    [
        ({"limits": {"model_id": "small"}}, 2, False),
        ({"limits": {"model_id": "large"}}, 2, True),
        ({"fingerprint": "other"}, 2, True),
        ({"fingerprint": "other"}, 1, False),
    ],
)
async def test_a_successor_with_another_model_says_so(successor, after, changed, logs):
    first = Script(["a", "b"], limits={"model_id": "small"})
    job = await taken_over(request(), first, after=after, successor=Script(["a", "b"], **successor))
    assert (job.final.text, job.final.model_changed) == ("ab", changed)
    assert any("a different model" in line for line in logs) == changed
