"""Budgets that do not fit, on every server, with no tokenizer to cut them first."""

import pytest

from harness.lightllm_server import LightLlmServer
from harness.model_server import HttpError, says
from harness.openai_server import FLAVORS, OpenAiServer
from harness.tgi_server import TgiServer
from tests.backends.helpers import chat, collect, connect, text_of
from worker.errors import ContextOverflow
from worker.protocol import MAX_INT32

SERVERS = {"tgi": TgiServer, "lightllm": LightLlmServer, "openai": OpenAiServer}
LONG = "a " * 3500
CASES = [
    *(("openai", {"flavor": flavor}, inputs) for flavor in FLAVORS for inputs in (chat(LONG), LONG)),
    *(("openai", {"vllm_version": (0, n)}, inputs) for n in (8, 11, 19) for inputs in (chat(LONG), LONG)),
    *(("tgi", {"version": version}, LONG) for version in (None, (1, 1), (3, 3))),
    *(("lightllm", {"is_recent": is_recent}, LONG) for is_recent in (False, True)),
]


async def budgets_sent(kind, fields, inputs, budget, **options):
    """The budget of each request that it took to get an answer."""
    server = SERVERS[kind](**{"max_total_tokens": 4096, "generate": says("ok")} | fields)
    async with server, connect(kind, server.url, **options) as backend:
        await backend.ready()
        assert text_of(await collect(backend, inputs, max_new_tokens=budget)) == "ok"
    names = ("max_tokens", "max_completion_tokens", "max_new_tokens")
    return [next(filter(None, map(sent.parameters.get, names)), None) for sent in server.requests]


@pytest.mark.parametrize("budget", [1024, 4096, 32_000, MAX_INT32])
@pytest.mark.parametrize(("kind", "fields", "inputs"), CASES, ids=lambda value: str(value)[:26])
async def test_a_prompt_that_fits_is_answered_whatever_the_budget(kind, fields, inputs, budget):
    sent = await budgets_sent(kind, fields, inputs, budget)
    assert all((asked or 0) <= min(budget, 2**15) for asked in sent)
    assert sent[-1] is None or sent[-1] >= 298, "at least half of the 596 tokens that fit"


@pytest.mark.parametrize("flavor", ["vllm", "sglang", "llamacpp", "ollama", "webui", "openai"])
async def test_an_open_budget_is_left_to_the_server_in_one_request(flavor):
    assert await budgets_sent("openai", {"flavor": flavor}, chat("Hi"), MAX_INT32) == [None]


@pytest.mark.parametrize(
    ("kind", "fields", "inputs", "budget", "sent"),
    [
        ("openai", {"vllm_version": (0, 11)}, chat(LONG), 1024, [1024, 594]),
        ("openai", {"vllm_version": (0, 19)}, chat(LONG), 1024, [1024, None]),
        ("openai", {"flavor": "sglang", "max_completion_tokens": 4096}, chat("Hi"), 32_000, [None]),
        ("openai", {"flavor": "openai", "max_completion_tokens": 2048}, chat("Hi"), 3000, [3000, 2048]),
        ("tgi", {"version": (1, 1)}, LONG, MAX_INT32, [4095, 596]),
        ("lightllm", {"is_recent": True}, LONG, 1024, [1024, 596]),
    ],
    ids=lambda value: str(value)[:26],
)
async def test_the_next_budget_follows_from_the_refusal(kind, fields, inputs, budget, sent):
    assert await budgets_sent(kind, fields, inputs, budget) == sent


async def test_the_operators_context_is_the_limit_where_the_server_names_none():
    assert await budgets_sent("lightllm", {}, LONG, MAX_INT32, max_context=4096) == [4095, 596]


async def test_an_api_that_refuses_a_budget_in_unknown_words_is_sent_none():
    refusal = HttpError(400, '{"error": {"message": "The valid range of max_tokens is [1, 8192]"}}')
    fields = {"flavor": "openai", "faults": [refusal]}
    assert await budgets_sent("openai", fields, chat("Hi"), 32_000) == [32_000, None]


async def test_an_api_that_insists_on_a_budget_is_sent_one():
    refusal = HttpError(400, '{"error": {"message": "max_tokens: Field required"}}')
    fields = {"flavor": "openai", "faults": [refusal], "max_total_tokens": 10**5}
    assert await budgets_sent("openai", fields, chat("Hi"), MAX_INT32) == [None, 2**15]


@pytest.mark.parametrize("budget", [1024, MAX_INT32])
@pytest.mark.parametrize("flavor", ["sglang", "tgi"])
async def test_old_turns_still_give_way_to_the_answer(flavor, budget):
    with pytest.raises(ContextOverflow):
        await budgets_sent("openai", {"flavor": flavor}, chat(LONG, "Yes?", "Hi"), budget)


@pytest.mark.parametrize(("kind", "fields"), [("tgi", {}), ("lightllm", {"is_recent": True})])
async def test_a_prompt_that_does_not_fit_is_an_overflow(kind, fields):
    with pytest.raises(ContextOverflow):
        await budgets_sent(kind, fields, LONG * 2, MAX_INT32)
