"""The backend as the reply pipeline uses it."""

import asyncio
from contextlib import aclosing

import pytest
import torch

from harness.engine import ask, engine_of, generate, random_prompts, request, serve
from harness.tiny_models import EOS, VOCABULARY, byte_fallback_tokenizer, make_model, save_model
from harness.waiting import until
from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendUnavailable,
    ContextOverflow,
    FatalError,
    InvalidRequest,
)
from worker.interface import Token
from worker.protocol import MAX_INT32
from worker.telemetry.metrics import REGISTRY

PROMPT, OTHER = random_prompts(20, 33)
PAGE_BYTES = 16 * 2 * 2 * 2 * 12 * 4
"""Tokens, layers, key and value, heads, head size, float32."""


def before_each_step(backend, action):
    """Call `action(chunks)` on the engine's thread."""
    runner = engine_of(backend).runner
    forward = runner.forward

    def watched(batch):
        action(batch.chunks)
        return forward(batch)

    runner.forward = watched


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"repetition_penalty": 1.5, "frequency_penalty": -0.5, "presence_penalty": 1},
        {"seed": 2**63 + 5, "top_p": 0.9, "repetition_penalty": 1.5, "watermark": True},
    ],
    ids=["greedy", "penalized", "seeded"],
)
async def test_reply_continues_exactly_from_every_token(folder, parameters):
    parameters = parameters | {"max_new_tokens": 20, "ignore_eos": True}
    async with serve(folder) as first, serve(folder) as second:
        whole = await ask(first, PROMPT, **parameters)
        assert len(whole.tokens) == 20
        assert any(token.text == "" for token in whole.tokens), "some cut must fall inside a character"
        for cut in range(len(whole.tokens) + 1):
            rest = await ask(second, PROMPT, whole.tokens[:cut], **parameters)
            assert [(t.id, t.text) for t in rest.tokens] == [(t.id, t.text) for t in whole.tokens[cut:]]
            assert rest.details.finish_reason == "length"


async def test_reply_of_another_backend_continues_from_its_text(llama, tmp_path):
    tokenizer = byte_fallback_tokenizer()
    async with serve(save_model(llama, tmp_path, tokenizer)) as backend:
        rest = await ask(backend, PROMPT, [Token(text=" a"), Token(text=" b")])
    assert rest.ids == generate(llama, PROMPT + tokenizer.convert_tokens_to_ids(["▁a", "▁b"]), 10)


async def test_unseeded_reply_reports_the_seed_that_repeats_it(folder):
    async with serve(folder) as backend:
        first, second = [await ask(backend, PROMPT, do_sample=True) for _ in range(2)]
        assert first.ids != second.ids
        assert (await ask(backend, PROMPT, seed=first.details.seed)).ids == first.ids


async def test_neutral_values_simply_work(folder, llama):
    async with serve(folder) as backend:
        reply = await ask(backend, PROMPT, seed=-1, temperature=0, top_p=1, top_k=0, typical_p=1)
    assert reply.ids == generate(llama, PROMPT)


async def test_end_token_of_the_generation_config_ends_the_reply(tmp_path):
    model = make_model()
    model.generation_config.eos_token_id = [EOS, generate(model, PROMPT)[3]]
    async with serve(save_model(model, tmp_path)) as backend:
        reply = await ask(backend, PROMPT)
        again = await ask(backend, PROMPT, reply.tokens)
    assert (len(reply.ids), reply.tokens[-1].special, reply.details.finish_reason) == (4, True, "eos_token")
    assert (again.ids, again.details.finish_reason) == ([], "eos_token")


async def test_reply_ends_where_the_context_does(folder):
    async with serve(folder, max_context=24) as backend:
        assert (await backend.ready()).max_total_tokens == 24
        reply = await ask(backend, PROMPT)
        assert (len(reply.ids), reply.details.finish_reason, reply.details.prompt_tokens) == (4, "length", 20)
        with pytest.raises(ContextOverflow, match="24 tokens"):
            await ask(backend, OTHER[:24])


async def test_budget_of_whatever_fits_reserves_no_pages(folder):
    batches = []
    unbounded = {"max_new_tokens": MAX_INT32, "ignore_eos": True}
    async with serve(folder, kv_memory=8 * PAGE_BYTES) as backend:
        before_each_step(backend, lambda chunks: batches.append(len(chunks)))
        replies = await asyncio.gather(*(ask(backend, prompt, **unbounded) for prompt in (PROMPT, OTHER)))
    assert [len(reply.ids) for reply in replies] == [128 - len(PROMPT), 128 - len(OTHER)]
    assert max(batches) == 2


async def test_short_chat_is_answered_during_a_long_prompt(folder, llama):
    (long,), lengths = random_prompts(400), []
    async with serve(folder, settings={"prefill_tokens": "8"}) as backend:
        before_each_step(backend, lambda chunks: lengths.extend(c.end for c in chunks if c.yields_token))
        replies = await asyncio.gather(ask(backend, long), ask(backend, PROMPT[:2]))
    assert [reply.ids for reply in replies] == [generate(llama, long), generate(llama, PROMPT[:2])]
    assert lengths[0] == 2


async def test_continued_reply_counts_no_more_cached_tokens_than_its_prompt_has(folder):
    async with serve(folder) as backend:
        whole = await ask(backend, PROMPT, max_new_tokens=40, ignore_eos=True)
        rest = await ask(backend, PROMPT, whole.tokens[:30], max_new_tokens=40, ignore_eos=True)
    assert (whole.details.cached_tokens, rest.details.cached_tokens) == (0, len(PROMPT))


async def test_bad_ids_are_refused_by_field(folder):
    async with serve(folder) as backend:
        for inputs in ([], "text", [1, VOCABULARY], [-1]):
            with pytest.raises(InvalidRequest, match=r"^inputs"):
                await ask(backend, inputs)
        with pytest.raises(InvalidRequest, match=r"^generated"):
            await ask(backend, PROMPT, [Token(text="a", id=VOCABULARY)])


async def test_preempted_replies_are_unchanged(folder):
    async def ask_all(backend):
        asks = (ask(backend, p, seed=n, max_new_tokens=60) for n, p in enumerate(random_prompts(*[20] * 6)))
        return [reply.ids for reply in await asyncio.gather(*asks)]

    async with serve(folder) as roomy, serve(folder, kv_memory=8 * PAGE_BYTES) as tight:
        assert await ask_all(tight) == await ask_all(roomy)
        assert engine_of(tight).scheduler.preemptions > 0
        assert (await tight.ready()).max_total_tokens == 128


@pytest.mark.parametrize(("switch", "hits"), [("on", 32), ("off", 0)])
async def test_follow_up_turn_reuses_the_cache_and_is_unchanged(folder, llama, switch, hits):
    def sample(name):
        return REGISTRY.get_sample_value(f"chat_worker_{name}")

    ratios = []
    async with serve(folder, kv_memory=10 * PAGE_BYTES, settings={"prefix_cache": switch}) as backend:
        before_each_step(backend, lambda _: ratios.append(sample("kv_cache_used_ratio")))
        follow_up = PROMPT + (await ask(backend, PROMPT, max_new_tokens=14)).ids + OTHER
        reply = await ask(backend, follow_up)
        assert (reply.ids, reply.details.cached_tokens) == (generate(llama, follow_up), hits)
        assert sample("kv_cache_used_ratio") == 0
        assert sample("prefix_cache_hit_tokens_total") == hits
        assert sample("prefix_cache_query_tokens_total") == len(PROMPT) + len(follow_up)
    assert ratios[0] == pytest.approx(0.2)


async def test_closing_a_stream_frees_its_slot_at_the_next_step(folder):
    loop, permits, steps = asyncio.get_running_loop(), asyncio.Semaphore(1), []

    def gate(chunks):
        steps.append([chunk.sequence.tokens[0] for chunk in chunks])
        asyncio.run_coroutine_threadsafe(permits.acquire(), loop).result()

    async with serve(folder, concurrency=1) as backend:
        before_each_step(backend, gate)
        async with aclosing(backend.stream(request(PROMPT, max_new_tokens=400))) as stream:
            reading = asyncio.ensure_future(anext(stream))
            waiting = asyncio.create_task(ask(backend, OTHER, max_new_tokens=1))
            never_started = asyncio.create_task(ask(backend, [7]))
            await until(lambda: len(steps) == 2)
            reading.cancel()
            never_started.cancel()
            await asyncio.wait([reading, never_started])
        permits.release()
        permits.release()
        await waiting
    assert steps == [[PROMPT[0]], [PROMPT[0]], [OTHER[0]]]


async def test_request_that_breaks_the_model_fails_alone(folder, llama):
    def fail(chunks):
        if any(chunk.sequence.tokens[0] == OTHER[0] for chunk in chunks):
            raise IndexError("secret")

    async with serve(folder) as backend:
        before_each_step(backend, fail)
        good, bad = await asyncio.gather(ask(backend, PROMPT), ask(backend, OTHER), return_exceptions=True)
    assert good.ids == generate(llama, PROMPT)
    assert (type(bad), str(bad)) == (BackendError, "The model failed on this request (IndexError).")


async def test_output_that_is_not_a_number_fails_alone_and_leaves_no_trace(tmp_path):
    """It spreads through masked attention to earlier pages, so those must not be used again."""
    model = make_model()
    model.get_input_embeddings().weight[5] = torch.nan
    async with serve(save_model(model, tmp_path)) as backend:
        with pytest.raises(BackendError, match="not a number"):
            await ask(backend, [*OTHER, 5])
        for prompt in (PROMPT[:3], OTHER):
            assert (await ask(backend, prompt)).ids == generate(model, prompt)


@pytest.mark.parametrize("fitting", [5, 0])
async def test_step_that_runs_out_of_memory_is_retried_in_parts(folder, llama, fitting):
    def limit(chunks):
        if sum(chunk.length for chunk in chunks) > fitting:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    async with serve(folder) as backend:
        before_each_step(backend, limit)
        replies = await asyncio.gather(ask(backend, PROMPT), ask(backend, OTHER), return_exceptions=True)
        await backend.ready()
    if fitting:
        assert [reply.ids for reply in replies] == [generate(llama, PROMPT), generate(llama, OTHER)]
    else:
        assert [type(reply) for reply in replies] == [BackendOverloaded] * 2


async def test_device_fault_fails_every_stream_and_then_ready(folder):
    def fault(chunks):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nmore")

    async with serve(folder, audit=False) as backend:
        before_each_step(backend, fault)
        errors = await asyncio.gather(ask(backend, PROMPT), ask(backend, OTHER), return_exceptions=True)
        assert [type(error) for error in errors] == [FatalError] * 2
        with pytest.raises(FatalError, match=r"The device failed: CUDA error: .* encountered$"):
            await backend.ready()


async def test_closed_backend_is_unavailable(folder):
    async with serve(folder) as backend:
        pass
    with pytest.raises(BackendUnavailable):
        await ask(backend, PROMPT)
