"""The rules of a reply, on one worker."""

import asyncio
import gc
from dataclasses import replace

import pytest

from harness.models import SMOLLM
from harness.schemas import chain_of_definitions, shared_constant
from harness.waiting import SECOND, soon, until
from tests.support.replies import HANG, QUICK, MemoryJob, Script, answer, request, start
from tests.support.tokenizers import plain
from worker.coordinators.base import Interruption
from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendUnavailable,
    ContextOverflow,
    FatalError,
    InvalidRequest,
    StreamBroken,
)
from worker.interface import GenerateStreamResponse, StreamDetails, Token
from worker.prompting.template import ChatTemplate
from worker.protocol import Final, PromptTokensResponse, ReasoningResponse, ScoredToken, TokenResponse, Usage
from worker.reply import recorder

WORDS = ["One", " two", " three", " four"]


class Yields(Script):
    """Its model is a function that gives the responses themselves."""

    def _responses(self, written, request):
        return written


async def test_tokens_add_up_to_the_final_text_and_the_end_token_is_not_shown():
    job = await answer(request(), Script(WORDS))
    assert job.shown == WORDS
    assert (job.final.finish_reason, job.final.usage.completion_tokens) == ("eos_token", 5)


async def test_the_budget_ends_a_reply_by_length():
    job = await answer(request(max_new_tokens=2), Script(WORDS))
    assert (job.final.text, job.final.finish_reason) == ("One two", "length")


async def test_a_backend_that_ignores_the_budget_is_cut_off():
    endless = Yields(lambda _: iter(lambda: GenerateStreamResponse(token=Token(text="a")), None))
    job = await answer(request(max_new_tokens=3), endless)
    assert (job.final.text, job.final.finish_reason, endless.open_streams) == ("aaa", "length", 0)


@pytest.mark.parametrize(
    ("field", "value", "limit"),
    [
        ("tools", [{"name": "a", "parameters": shared_constant()}], "1,000,000 JSON values"),
        ("grammar", {"type": "json", "value": chain_of_definitions()}, "1,024 levels"),
    ],
    ids=["tools", "grammar"],
)
async def test_a_schema_that_no_client_has_checked_is_refused_with_its_limit(field, value, limit):
    job = await answer(request(**{field: value}), Script(WORDS, options=["grammar"]))
    assert (job.final.code, job.final.field, limit in job.final.error) == ("invalid_request", field, True)


async def test_a_reply_of_huge_tokens_is_bounded(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_PASS_CHARS", 10)
    job = await answer(request(), Script(["abcdef"] * 5))
    assert (job.final.code, job.final.text) == ("backend_error", "abcdef")


@pytest.mark.parametrize("tokens", [["ok ", "EN", "D", "x"], ["ok", " ENDING", " more", "x"]])
async def test_a_stop_is_never_shown_and_closes_the_request(tokens):
    backend = Script(tokens)
    job = await answer(request(stop=["END"]), backend)
    assert (job.final.text, job.final.finish_reason) == ("ok ", "stop_sequence")
    assert backend.sent < 4
    assert backend.open_streams == 0


@pytest.mark.parametrize(("budget", "reason"), [(2, "length"), (9, "eos_token")])
async def test_held_back_text_is_shown_when_no_stop_follows(budget, reason):
    job = await answer(request(stop=["END"], max_new_tokens=budget), Script(["ok ", "EN"]))
    assert (job.shown, job.final.finish_reason) == (["ok ", "EN"], reason)


async def test_a_special_token_can_be_a_stop():
    job = await answer(request(stop=["<|user|>"]), Script(["a", Token(text="<|user|>", special=True), "b"]))
    assert (job.final.text, job.final.finish_reason) == ("a", "stop_sequence")


async def test_half_a_surrogate_pair_becomes_a_replacement_character():
    assert (await answer(request(), Script(["a\ud83d"]))).final.text == "a\ufffd"


async def test_reasoning_stays_apart_from_the_answer_and_its_stops():
    job = await answer(request(stop=["Hm"]), Script([Token(text="Hm.", reasoning=True), "Yes"]))
    assert [event.text for event in job.of(ReasoningResponse)] == ["Hm."]
    assert (job.final.text, job.final.reasoning, job.final.usage.completion_tokens) == ("Yes", "Hm.", 3)


async def test_a_servers_own_counts_complete_the_usage():
    details = StreamDetails(generated_tokens=7, prompt_tokens=11, finish_reason="eos_token")
    assert (await answer(request(), Script(["several tokens", details]))).final.usage == Usage(11, 7)


async def test_prompt_log_probabilities_are_sent_once():
    scored = GenerateStreamResponse(prompt_tokens=(ScoredToken(text="Hi"),))
    end = GenerateStreamResponse(details=StreamDetails(generated_tokens=0, finish_reason="eos_token"))
    backend = Yields([scored, end], options=("prompt_logprobs",), faults=[(1, StreamBroken("cut"))])
    job = await answer(request(prompt_logprobs=True), backend)
    assert [event.tokens for event in job.of(PromptTokensResponse)] == [scored.prompt_tokens]


@pytest.mark.parametrize("after", [0, 2])
async def test_a_cancel_keeps_the_text_so_far_and_closes_the_request(after):
    job, backend = MemoryJob(request()), Script(WORDS, faults=[(after, HANG)])
    _, task = await start(job, backend)
    await until(lambda: backend.open_streams and len(job.shown) == after)
    job.interrupt(Interruption.CANCELLED)
    await soon(task)
    assert (job.final.finish_reason, job.final.text) == ("cancelled", "".join(WORDS[:after]))
    assert (job.final.usage.completion_tokens, backend.open_streams) == (after, 0)


async def test_a_deadline_ends_a_reply_in_an_error():
    job = MemoryJob(request())
    job.interrupt(Interruption.EXPIRED)
    assert (await answer(job, Script(WORDS, faults=[(0, HANG)]))).final.code == "deadline_exceeded"


async def test_a_lost_job_stops_generating_and_gets_no_final_event():
    backend = Script(WORDS * 100)
    job = await answer(MemoryJob(request(), dies_after=3), backend)
    assert (job.of(Final), backend.open_streams) == ([], 0)
    assert backend.sent < 10


@pytest.mark.parametrize(
    "fault", [None, BackendUnavailable("down"), BackendOverloaded("busy", retry_after=0.01)]
)
async def test_a_passing_fault_is_retried(fault):
    job = await answer(request(), Script(WORDS, faults=[(0, fault), (0, fault), (2, fault)]))
    assert job.shown == WORDS


async def test_a_lasting_fault_is_reported_after_a_bounded_time():
    job = await answer(request(), Script(WORDS, faults=[(1, None)] + [(0, None)] * 10_000))
    assert (job.final.code, job.final.retryable, job.final.text) == ("stream_broken", True, "One")


async def test_each_new_token_renews_the_patience():
    backend = Script(["a"] * 30, faults=[(1, StreamBroken("cut"))] * 30)
    job = await answer(request(), backend, timeouts=replace(QUICK, first_retry=0.01, retry=0.05))
    assert job.final.text == "a" * 30


async def test_a_wait_longer_than_the_patience_is_reported_at_once():
    backend = Script(WORDS, faults=[(0, BackendOverloaded("busy", retry_after=3600))])
    assert (await answer(request(), backend)).final.code == "backend_overloaded"


@pytest.mark.parametrize("fault", [BackendError("no"), InvalidRequest("no")])
async def test_a_refusal_is_not_retried(fault):
    backend = Script(WORDS, faults=[(0, fault)])
    final = (await answer(request(), backend)).final
    assert (final.code, final.error, final.retryable, len(backend.requests)) == (fault.code, "no", False, 1)


@pytest.mark.parametrize(
    ("after", "limit", "words"), [(0, "first_token", "no first token"), (1, "stall", "nothing for")]
)
async def test_silence_has_a_named_timeout(after, limit, words):
    timeouts = replace(QUICK, retry=0, **{limit: 0.05})
    backend = Script(WORDS, faults=[(after, HANG)])
    final = (await answer(request(), backend, timeouts=timeouts)).final
    assert (final.code, words in final.error, backend.open_streams) == ("backend_timeout", True, 0)


async def test_neither_a_long_reply_nor_a_slow_reader_counts_as_silence():
    class SlowJob(MemoryJob):
        async def send(self, event):
            await super().send(event)
            if isinstance(event, TokenResponse):
                await asyncio.sleep(0.15 * SECOND)

    timeouts = replace(QUICK, retry=0, stall=0.1 * SECOND, first_token=0.1 * SECOND)
    job = await answer(SlowJob(request()), Script(WORDS[:2]), timeouts=timeouts)
    assert job.final.finish_reason == "eos_token"


async def test_a_bug_fails_its_job_alone_and_its_message_is_neither_shown_nor_logged(logs):
    job = await answer(request(), Script(WORDS, faults=[(1, KeyError("private " + "words"))]))
    assert (job.final.code, job.final.text) == ("internal_error", "One")
    assert "KeyError" in "".join(logs)
    assert "private words" not in job.final.error + "".join(logs)


async def test_a_fatal_error_leaves_the_job_open_for_another_worker():
    job = MemoryJob(request())
    with pytest.raises(FatalError):
        await answer(job, Script(WORDS, faults=[(1, FatalError("device"))]))
    assert job.of(Final) == []


@pytest.mark.parametrize(
    "option",
    [
        {"logprobs": True},
        {"watermark": True},
        {"top_n_tokens": 2},
        {"prompt_logprobs": True},
        {"grammar": {"type": "regex", "value": "a"}},
    ],
)
async def test_an_option_that_changes_the_meaning_is_refused_by_name(option):
    backend = Script(WORDS)
    final = (await answer(request(**option), backend)).final
    assert (final.code, final.error.split(":")[0], backend.requests) == ("unsupported_option", *option, [])


async def test_a_hint_that_the_backend_lacks_is_dropped_and_named():
    backend = Script(WORDS)
    job = await answer(request(top_k=5, temperature=0.5, extra={"a": 1}, plugins=[{"url": "x"}]), backend)
    assert set(job.final.dropped_options) == {"top_k", "extra", "plugins"}
    sent = backend.requests[0].parameters
    assert (sent.top_k, sent.extra, sent.temperature) == (None, {}, 0.5)


async def test_neutral_values_need_no_support():
    neutral = {"top_p": 1, "top_k": 0, "typical_p": 1, "temperature": 0, "seed": 2**64 - 1, "top_n_tokens": 0}
    backend = Script(WORDS, options=())
    assert (await answer(request(**neutral), backend)).final.dropped_options == ()
    assert backend.requests[0].parameters.do_sample is False


async def test_a_sampled_reply_reports_the_seed_that_its_backend_got():
    backend = Script(WORDS)
    assert (await answer(request(seed=2**64 - 1), backend)).final.seed == 2**64 - 1
    assert (await answer(request(), backend)).final.seed == backend.requests[1].parameters.seed is not None


def reads_at_most(characters):
    def model(request):
        if len(request.inputs) > characters:
            raise ContextOverflow("too long")
        return ["ok"]

    return Script(model)


async def test_without_a_tokenizer_a_servers_refusal_drops_old_turns():
    chat = [{"role": "system", "content": "Be brief."}]
    for turn in range(9):
        chat += [{"role": "user", "content": f"q{turn}"}, {"role": "assistant", "content": f"a{turn}"}]
    backend = reads_at_most(200)
    assert (await answer(request(chat[:-1]), backend)).final.text == "ok"
    assert [word in backend.requests[-1].inputs for word in ("Be brief.", "q0", "q8")] == [True, False, True]


@pytest.mark.parametrize("raw", [False, True])
async def test_a_message_too_long_by_itself_is_an_error_unless_it_may_be_cut(raw):
    text = "start " + "x" * 500 + " end"
    assert (await answer(request(text, raw=raw), reads_at_most(200))).final.code == "context_overflow"
    backend = reads_at_most(200)
    assert (await answer(request(text, raw=raw, on_overflow="cut"), backend)).final.text == "ok"
    assert "x end" in backend.requests[-1].inputs


async def test_the_turns_of_a_chat_share_a_conversation_key():
    backend, chat = Script(WORDS), [{"role": "user", "content": "First"}]
    chat += (await answer(request(chat), backend)).final.messages
    await answer(request([*chat, {"role": "user", "content": "Second"}]), backend)
    assert [sent.conversation for sent in backend.requests] == ["First", "First"]


async def test_a_servers_message_is_not_logged_since_it_may_quote_the_chat(logs):
    faults = [(1, StreamBroken("my secret")), (0, InvalidRequest("my secret"))]
    assert (await answer(request(), Script(WORDS, faults=faults))).shown == WORDS
    assert ("stream_broken" in "".join(logs), "my secret" in "".join(logs)) == (True, False)


async def test_a_panic_fails_its_job_alone():
    class Panic(BaseException):
        pass

    assert (await answer(request(), Script(WORDS, faults=[(0, Panic())]))).final.code == "internal_error"


async def test_truncate_is_named_as_dropped_where_the_server_writes_the_prompt():
    job = await answer(
        request(truncate=3), Script(WORDS, input="messages"), template=ChatTemplate(plain(SMOLLM))
    )
    assert job.final.dropped_options == ("truncate",)


async def test_a_reply_leaves_nothing_for_the_garbage_collector():
    """With a thousand replies open, each collection pauses all of them for a tenth of a second."""
    await answer(request(), Script(WORDS))
    gc.collect()
    gc.disable()
    try:
        for _ in range(100):
            await answer(request(), Script(WORDS))
        assert gc.collect() < 100
    finally:
        gc.enable()


@pytest.mark.parametrize("media", [frozenset(), frozenset({"image"})])
async def test_an_image_reaches_only_a_backend_that_takes_images(media):
    parts = [{"type": "image", "media_type": "image/png", "data": "aGk="}, {"type": "text", "text": "Red?"}]
    backend = Script(["Yes"], input="messages", limits={"media": media})
    final = (await answer(job := request([{"role": "user", "parts": parts}]), backend)).final
    if media:
        assert backend.requests[0].inputs == job.input
    else:
        assert (final.code, final.field, backend.requests) == ("unsupported_option", "input", [])
