"""Fitting a prompt costs what the context allows, whatever the size of the input, and stops at a cancel."""

import asyncio
import threading
from contextlib import suppress
from random import Random

import pytest

from harness.models import SMOLLM
from harness.waiting import DEADLINE, soon, until
from tests.support import tokenizers
from tests.support.families import FAMILIES
from tests.support.replies import Script, answer, request
from worker.errors import ContextOverflow
from worker.interface import Capabilities
from worker.prompting.prompt import PromptRequest
from worker.prompting.prompter import Prompter
from worker.prompting.template import ChatTemplate
from worker.protocol import Message

CONTEXT = 8192


def prose(characters):
    random = Random(characters)
    words = ["tide", "harbour", "of", "the", "moon", "rises", "slowly", "Cork", "at", "night"]
    return " ".join(random.choices(words, k=characters // 5))


class Counting(ChatTemplate):
    """Notes how much text it is asked to tokenize."""

    tokenized = 0

    def encode(self, text, **options):
        self.tokenized += len(text)
        return super().encode(text, **options)


async def build(template, job, context=CONTEXT):
    prompter = Prompter(template)
    try:
        wanted = PromptRequest(input=job.input, parameters=job.parameters)
        return await prompter.build(wanted, Capabilities(input="ids", max_total_tokens=context))
    finally:
        prompter.close()


HUGE = 30 * CONTEXT
THREAD = [{"role": ("user", "assistant")[n % 2], "content": prose(200 + n)} for n in range(401)]


@pytest.mark.parametrize(
    ("job", "fits"),
    [
        (request(prose(HUGE)), False),
        (request(prose(HUGE), raw=True), False),
        (request(prose(HUGE), truncate=10**6), False),
        (request(prose(HUGE), on_overflow="cut"), True),
        (request(prose(HUGE), raw=True, on_overflow="cut"), True),
        (request(prose(HUGE), truncate=CONTEXT // 2), True),
        (request(THREAD), True),
    ],
    ids=["chat", "raw", "truncated too little", "cut chat", "cut raw", "truncated", "thread"],
)
async def test_little_more_is_tokenized_than_the_context_holds(job, fits):
    template, prompt = Counting(tokenizers.plain(SMOLLM)), None
    with suppress(ContextOverflow):
        prompt = await build(template, job)
    contexts = template.tokenized / (4.5 * CONTEXT)
    assert (prompt is not None, contexts < (5 if fits else 2.5)) == (fits, True), contexts
    assert not fits or CONTEXT // 2 <= prompt.tokens < CONTEXT


@pytest.mark.parametrize("raw", [False, True])
async def test_spaces_that_would_fit_in_tokens_are_cut_to_the_limit_on_characters(raw):
    template = ChatTemplate(tokenizers.plain(SMOLLM))
    prompt = await build(
        template, request(" " * 600_000 + "Why?", raw=raw, on_overflow="cut"), context=20_000
    )
    text = template.decode(prompt.inputs)
    assert "Why?" in text
    assert 500_000 < text.count(" ") <= 2**19 + 100


async def test_a_long_thread_keeps_nearly_all_that_fits_and_the_final_says_what_went():
    template = ChatTemplate(tokenizers.plain(SMOLLM))
    backend = Script(["ok"], limits={"max_total_tokens": CONTEXT})
    final = (await answer(request(THREAD), backend, template=template)).final
    kept = backend.requests[0].inputs.count("<|im_end|>") - 1  # The template adds a system message.
    assert final.dropped_messages == len(THREAD) - kept > 0
    assert 0.95 * (CONTEXT - 1024) < final.usage.prompt_tokens <= CONTEXT - 1024


@pytest.mark.parametrize("template", [ChatTemplate(None, "chatml"), FAMILIES["think+hermes"].template])
async def test_results_in_a_row_are_joined_once_and_not_each_to_all_before_it(template, monkeypatch):
    copied, joined = [], Message.joined
    monkeypatch.setattr(
        Message, "joined", lambda it, *more: copied.append(len(it.content)) or joined(it, *more)
    )
    results = [{"role": "tool", "content": f"Result {n}.", "tool_call_id": f"c{n}"} for n in range(4000)]
    backend = Script(["ok"])
    await answer(request([THREAD[0], *results], tools=[{"name": "tide"}]), backend, template=template)
    assert backend.requests[0].inputs.count("Result ") == 4000
    assert sum(copied) < 2 * len(backend.requests[0].inputs)


async def test_a_cancel_stops_the_tokenizing():
    go_on = threading.Event()

    class Held(Counting):
        def encode(self, text, **options):
            ids = super().encode(text, **options)
            assert go_on.wait(DEADLINE)
            return ids

    template = Held(tokenizers.plain(SMOLLM))
    prompter, job = Prompter(template), request(prose(10**6))
    wanted, limits = PromptRequest(input=job.input, parameters=job.parameters), {"max_total_tokens": 100_000}
    building = asyncio.create_task(prompter.build(wanted, Capabilities(input="ids", **limits)))
    await until(lambda: template.tokenized)
    building.cancel()
    await asyncio.wait([building])
    at_cancel = template.tokenized
    go_on.set()
    # This waits for the same thread, and is tokenized once.
    after = PromptRequest(input="a" * 40_000, parameters=job.parameters)
    await soon(prompter.build(after, Capabilities(input="ids")))
    assert template.tokenized == at_cancel + 40_000
