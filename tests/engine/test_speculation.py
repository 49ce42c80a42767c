"""Drafts change how many steps a reply takes, and nothing else."""

import asyncio
import random
from itertools import islice, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.engine import ask, engine_of, generate, random_prompts, sequence, serve
from harness.tiny_models import EOS, make_model, save_model
from tests.engine.test_backend import before_each_step
from worker.engine.options import EngineOptions
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import RunnerLimits
from worker.engine.speculation import MAX_DRAFT_TOKENS, PromptLookup, choose_drafts
from worker.telemetry.metrics import REGISTRY

PROMPT, OTHER = random_prompts(20, 33)
OFF = {"speculation": "off"}
# With so few tokens to choose from, a reply repeats itself often, and departs from that often.
REPETITIVE = {"logit_bias": {40: 14, 41: 12, 42: 11}, "max_new_tokens": 80}


def guessed(tokens, lookup=None):
    return [token for token, _ in (lookup or PromptLookup()).guesses(list(tokens))]


def test_guess_continues_the_longest_match_and_not_the_latest():
    assert guessed([1, 2, 3, 4, 5, 9, 3, 8, 1, 2, 3])[:3] == [4, 5, 9]


def test_text_that_repeats_nothing_gives_no_guess():
    assert guessed([1]) == guessed(range(50)) == []


def test_loop_goes_round_up_to_the_longest_draft():
    assert guessed([7, 1, 2, 1, 2]) == ([1, 2] * 8)[:MAX_DRAFT_TOKENS]


def test_copy_stays_with_its_passage_through_a_phrase_that_recurs():
    lookup, tokens = PromptLookup(), [10, 11, 1, 2, 3, 12, 20, 1, 2, 3, 21, 99]
    for token in [10, 11, 1, 2, 3]:
        tokens.append(token)
        guesses = guessed(tokens, lookup)
    assert guesses[0] == 12


def test_step_reads_only_the_end_of_a_long_text():
    class Watched(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

    lookup, tokens = PromptLookup(), Watched([*range(10_000), 5, 6])
    next(lookup.guesses(tokens))
    tokens.append(7)
    tokens.reads = 0
    assert next(lookup.guesses(tokens))[0] == 8
    assert tokens.reads < 30


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 5))
def test_any_guess_has_followed_the_last_token_before(text, stride):
    lookup = PromptLookup()
    for end in range(1, len(text) + 1, stride):
        tokens = text[:end]
        followers = {after for before, after in pairwise(tokens) if before == tokens[-1]}
        first = guessed(tokens, lookup)[:1]
        assert set(first) <= followers
        assert bool(first) == bool(followers)


def test_reply_stops_drafting_while_guesses_fail_and_starts_again_when_it_copies():
    def drafts_while(new_tokens):
        lengths = []
        for token in new_tokens:
            tokens.append(token)
            lengths.append(len(choose_drafts([lookup.guesses(tokens)], 1, 12)[0]))
        return lengths

    lookup, tokens = PromptLookup(), list(range(1000, 1040))
    misleading = drafts_while(token for fresh in range(100, 160) for token in (1, 2, 3, fresh))
    assert misleading[6] > 0
    assert misleading[-100:] == [2, 1, 0, 0] * 25, "only the tokens that always follow are drafted"
    assert drafts_while(range(1000, 1030))[-1] >= 6


def test_fuller_step_takes_only_likelier_tokens_and_a_full_one_none():
    def lengths(rows):
        guesses = [iter([(1, 0.99), (2, 0.9), (3, 0.1)]), iter([(4, 0.6), (5, 0.4)])]
        return [len(draft) for draft in choose_drafts(guesses, rows, 20)]

    assert [lengths(rows) for rows in (2, 8, 14, 19, 20)] == [[2, 2], [2, 1], [2, 0], [1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("pages", "new_tokens", "prefill_tokens", "end"), [(9, 2, 99, 16), (4, 1, 99, 15), (9, 9, None, 15)]
)
def test_draft_stays_within_the_budget_and_needs_a_runner_that_can_rewind(
    pages, new_tokens, prefill_tokens, end
):
    limits = RunnerLimits(sequences=1, pages=pages, page_size=4, prefill_tokens=prefill_tokens)
    scheduler, looping = Scheduler(limits, speculate=True), sequence([5] * 14, new_tokens=new_tokens + 1)
    scheduler.add(looping)
    scheduler.complete(*scheduler.schedule())
    looping.tokens.append(5)
    assert scheduler.schedule() == [(looping, 14, end)]


@pytest.mark.parametrize(("value", "meaning"), [("on", True), ("off", False)])
def test_option_is_on_or_off(value, meaning):
    assert EngineOptions.parse({"speculation": value}).speculation is meaning
    assert EngineOptions.parse({}).speculation


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    model = make_model(hidden_size=64, intermediate_size=128, head_dim=16)
    return save_model(model, tmp_path_factory.mktemp("wide"))


@pytest.fixture
async def pair(installed, wide_folder):
    """Two native backends: one that speculates, in a small cache, and one that does not."""
    async with (
        serve(wide_folder, dtype="bfloat16", max_context=128, concurrency=4) as on,
        serve(wide_folder, dtype="bfloat16", settings=OFF) as off,
    ):
        assert type(engine_of(on).runner).__name__ == "NativeRunner"
        yield on, off
        assert engine_of(off).drafted_tokens == 0


def draft_from(monkeypatch, texts, *, errors):
    """Has every reply draft the rest of its own text, with a share of the tokens wrong."""
    dice = random.Random(0)

    def guesses(_, tokens):
        rest = next(text[len(tokens) :] for text in texts if text[: len(tokens)] == tokens)
        return ((3 if dice.random() < errors else token, 1) for token in islice([*rest, 3, 3], 15))

    monkeypatch.setattr(PromptLookup, "guesses", guesses)


def same(reply, expected):
    """Tokens compare by text, log-probability and the likeliest others too."""
    return (reply.tokens, reply.prompt_tokens, reply.details) == (
        expected.tokens,
        expected.prompt_tokens,
        expected.details,
    )


async def test_native_replies_are_identical_under_every_option(pair, monkeypatch):
    on, off = pair
    cases = [
        {},
        {"seed": 1, "temperature": 1.5, "top_p": 0.9, "top_k": 50, "watermark": True},
        {"seed": 2, "repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": -0.5},
        {"seed": 3, "top_n_tokens": 3, "prompt_logprobs": True},
        {"seed": 4, "grammar": {"type": "regex", "value": "([a-f]{3} [0-9]{2},){4}"}},
        {"seed": 5, "logit_bias": {EOS: 4}},
    ]
    prompts = random_prompts(*range(10, 10 + len(cases)))

    def ask_each(backend):
        return [
            ask(backend, prompt, max_new_tokens=45, **case)
            for prompt, case in zip(prompts, cases, strict=True)
        ]

    expected = await asyncio.gather(*ask_each(off))
    assert {reply.details.finish_reason for reply in expected} == {"length", "eos_token"}
    texts = [prompt + reply.ids for prompt, reply in zip(prompts, expected, strict=True)]
    for errors in (0, 0.25):
        draft_from(monkeypatch, texts, errors=errors)
        for asking, reply in zip(ask_each(on), expected, strict=True):
            accepted = engine_of(on).accepted_tokens
            assert same(await asking, reply)
            assert engine_of(on).accepted_tokens > accepted
        assert all(map(same, await asyncio.gather(*ask_each(on)), expected))


async def test_real_lookup_saves_steps_and_is_counted(pair):
    on, off = pair
    steps = []
    before_each_step(on, steps.append)
    reply = await ask(on, PROMPT, seed=1, **REPETITIVE)
    assert same(reply, await ask(off, PROMPT, seed=1, **REPETITIVE))
    engine = engine_of(on)
    assert 0 < engine.accepted_tokens == len(reply.ids) - len(steps) < engine.drafted_tokens


async def test_cache_offers_accepted_tokens_and_never_a_rejected_one(pair, monkeypatch):
    on, off = pair
    rejected = []

    def note(chunks):
        rejected.extend(each.sequence.tokens + each.draft for each in chunks if 3 in each.draft)

    whole = PROMPT + (await ask(off, PROMPT, max_new_tokens=77, ignore_eos=True)).ids
    draft_from(monkeypatch, [whole], errors=0.2)
    before_each_step(on, note)
    await ask(on, PROMPT, max_new_tokens=77, ignore_eos=True)
    monkeypatch.undo()
    assert (await ask(on, whole, max_new_tokens=1)).details.cached_tokens == 96
    for text in [whole, *rejected]:
        ours, expected = [await ask(backend, [*text, 9], max_new_tokens=1) for backend in pair]
        assert same(ours, expected)
        assert text[: ours.details.cached_tokens] == whole[: ours.details.cached_tokens]


async def test_preempted_replies_are_identical(installed, wide_folder):
    async def ask_all(backend):
        return await asyncio.gather(
            *(ask(backend, p, seed=1, **REPETITIVE) for p in random_prompts(20, 21, 22))
        )

    async with serve(wide_folder, dtype="bfloat16", settings=OFF) as off:
        runner = engine_of(off).runner
        token_bytes = sum(layer.nbytes for layer in runner.cache) // runner.limits.cache_tokens
        async with serve(wide_folder, dtype="bfloat16", kv_memory=128 * token_bytes) as tight:
            assert all(map(same, await ask_all(tight), await ask_all(off)))
            engine = engine_of(tight)
            assert engine.scheduler.preemptions > 0
            for name, value in ("drafted", engine.drafted_tokens), ("accepted_draft", engine.accepted_tokens):
                assert REGISTRY.get_sample_value(f"chat_worker_{name}_tokens_total") == value > 0


@pytest.mark.parametrize("fitting", [1, 6])
async def test_step_that_runs_out_of_memory_is_retried_in_halves_and_then_without_its_draft(pair, fitting):
    on, off = pair

    def limit(chunks):
        if sum(chunk.length for chunk in chunks) > fitting:
            raise torch.OutOfMemoryError

    before_each_step(on, limit)
    ours, expected = [
        await asyncio.gather(*(ask(backend, prompt, seed=1, **REPETITIVE) for prompt in (PROMPT, OTHER)))
        for backend in (on, off)
    ]
    assert all(map(same, ours, expected))
    assert (engine_of(on).accepted_tokens > 0) == (fitting > 1)


async def test_sampler_that_fails_inside_a_draft_loses_no_token(pair):
    on, off = pair
    runner, calls = engine_of(on).runner, []
    sample = runner.sample

    def flaky(logits, sequences):
        calls.append(1)
        if len(calls) == 3:
            raise torch.OutOfMemoryError
        return sample(logits, sequences)

    runner.sample = flaky
    before_each_step(on, lambda _: calls.clear())
    assert same(await ask(on, PROMPT, **REPETITIVE), await ask(off, PROMPT, **REPETITIVE))
    assert engine_of(on).accepted_tokens > 0


async def test_portable_replies_with_drafts_are_those_of_generate(folder, llama, monkeypatch):
    expected = [generate(llama, prompt, 40) for prompt in (PROMPT, OTHER)]
    draft_from(monkeypatch, [PROMPT + expected[0], OTHER + expected[1]], errors=0.2)
    async with serve(folder) as backend:
        replies = await asyncio.gather(*(ask(backend, p, max_new_tokens=40) for p in (PROMPT, OTHER)))
        assert engine_of(backend).accepted_tokens > 20
    assert [reply.ids for reply in replies] == expected


async def test_reply_that_is_cut_at_any_token_of_a_draft_continues_exactly(pair):
    on, off = pair
    options = REPETITIVE | {"seed": 1, "max_new_tokens": 40, "frequency_penalty": 0.05}
    whole = await ask(off, PROMPT, **options)
    for cut in range(len(whole.tokens)):
        assert (await ask(on, PROMPT, whole.tokens[:cut], **options)).tokens == whole.tokens[cut:]
    assert engine_of(on).accepted_tokens > len(whole.tokens)
