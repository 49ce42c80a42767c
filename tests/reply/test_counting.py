"""A job that only counts its prompt."""

import pytest

from harness.models import SMOLLM
from tests.support import tokenizers
from tests.support.replies import CITY, Script, answer, request
from worker.errors import ContextOverflow
from worker.prompting import prompter
from worker.prompting.template import ChatTemplate

TURNS = [{"role": role, "content": "Some words. " * 10} for role in ["user", "assistant"] * 5 + ["user"]]
TOOLS = [{"name": "weather", "parameters": CITY}]


@pytest.fixture(scope="module")
def template():
    return ChatTemplate(tokenizers.plain(SMOLLM))


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}])
async def test_the_count_is_what_a_reply_reports_and_the_model_is_not_asked(template, options):
    backend = Script(["Hi"], input="ids")
    counted = await answer(request(TURNS, count_only=True, **options), backend, template=template)
    assert (backend.requests, len(counted.events)) == ([], 1)

    replied = await answer(request(TURNS, max_new_tokens=1, **options), backend, template=template)
    usage = counted.final.usage
    assert usage.prompt_tokens == replied.final.usage.prompt_tokens
    assert (usage.prompt_tokens > 300, usage.completion_tokens, usage.estimated) == (True, 0, False)


@pytest.mark.parametrize("on_overflow", ["error", "cut"])
async def test_a_chat_that_would_not_fit_is_counted_whole_up_to_a_limit(template, monkeypatch, on_overflow):
    job = request(TURNS, count_only=True, on_overflow=on_overflow)
    large, small = Script([]), Script([], limits={"max_total_tokens": 64})
    counts = [(await answer(job, backend, template=template)).final.usage for backend in (large, small)]
    assert counts[0] == counts[1]

    for limit in (200, 10):
        monkeypatch.setattr(prompter, "MAX_COUNTED_TOKENS", limit)
        final = (await answer(job, small, template=template)).final
        assert (final.code, final.field) == ("context_overflow", "input")


async def test_the_count_is_marked_as_an_estimate_where_the_server_writes_the_prompt(template):
    job = await answer(request(TURNS, count_only=True), Script([], input="messages"), template=template)
    assert (job.final.usage.prompt_tokens > 300, job.final.usage.estimated) == (True, True)


async def test_a_worker_without_a_tokenizer_says_that_it_cannot_count():
    final = (await answer(request(TURNS, count_only=True), Script([]))).final
    assert (final.code, "no tokenizer" in final.error) == ("unsupported_option", True)


async def test_a_chat_that_must_keep_all_its_turns_gets_the_whole_context_or_is_refused_unasked(template):
    tokens = (await answer(request(TURNS, count_only=True), Script([]), template=template)).final.usage
    tight, small = (Script(["Hi"], limits={"max_total_tokens": tokens.prompt_tokens + it}) for it in (8, 0))
    assert (await answer(request(TURNS), tight, template=template)).final.dropped_messages

    job = request(TURNS, keep_all_turns=True)
    final = (await answer(job, tight, template=template)).final
    assert (final.dropped_messages, final.usage.prompt_tokens) == (0, tokens.prompt_tokens)
    assert ((await answer(job, small, template=template)).final.code, small.requests) == (
        "context_overflow",
        [],
    )


async def test_a_servers_refusal_of_such_a_chat_is_final():
    backend = Script(["a"], input="messages", faults=[(0, ContextOverflow("too long"))])
    final = (await answer(request(TURNS, keep_all_turns=True), backend)).final
    assert (final.code, len(backend.requests)) == ("context_overflow", 1)
