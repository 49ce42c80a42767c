"""A random model knows no JSON, so whatever is valid here is the grammar's doing."""

import asyncio
import json
import re
import threading

import jsonschema
import pytest
from llguidance import LLParserLimits

from harness.engine import ask, generate, random_prompts, serve
from harness.tiny_models import byte_fallback_tokenizer, byte_level_tokenizer, save_model
from harness.waiting import DEADLINE, soon
from worker.engine.sampling import grammar
from worker.errors import InvalidRequest
from worker.interface import Token

(PROMPT,) = random_prompts(10)


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


CALLS = {
    "anyOf": [
        record(name={"const": "weather"}, arguments=record(city={"type": "string", "maxLength": 6})),
        record(name={"const": "dice"}, arguments=record(sides={"enum": [6, 20]}, fair={"type": "boolean"})),
    ]
}
JSON = {"grammar": {"type": "json", "value": CALLS}, "max_new_tokens": 150}


@pytest.mark.parametrize("tokenizer", [byte_level_tokenizer, byte_fallback_tokenizer])
async def test_constrained_and_free_replies_share_a_batch(llama, tmp_path, tokenizer):
    pattern = r"(yes|no), [0-9]{3} €"
    async with serve(save_model(llama, tmp_path, tokenizer())) as backend:
        free, matched, *calls = await asyncio.gather(
            ask(backend, PROMPT),
            ask(
                backend,
                PROMPT,
                grammar={"type": "regex", "value": pattern},
                max_new_tokens=50,
                ignore_eos=True,
            ),
            *(ask(backend, PROMPT, seed=seed, top_k=5, temperature=2, **JSON) for seed in range(8)),
        )
    assert free.ids == generate(llama, PROMPT)
    assert re.fullmatch(pattern, matched.text)
    for call in calls:
        jsonschema.validate(json.loads(call.text), CALLS)
    assert {reply.details.finish_reason for reply in (matched, *calls)} == {"eos_token"}


async def test_json_continues_from_any_token_or_from_text(folder):
    async with serve(folder) as backend:
        whole = await ask(backend, PROMPT, seed=3, **JSON)
        cuts = range(len(whole.tokens) + 1)
        rests = await asyncio.gather(*(ask(backend, PROMPT, whole.tokens[:n], seed=3, **JSON) for n in cuts))
        assert [rest.ids for rest in rests] == [whole.ids[cut:] for cut in cuts]

        begun = '{"name": "wea'
        rest = await ask(backend, PROMPT, [Token(text=begun)], **JSON)
        jsonschema.validate(json.loads(begun + rest.text), CALLS)
        with pytest.raises(InvalidRequest, match=r"^generated"):
            await ask(backend, PROMPT, [Token(text="Sure!")], **JSON)


@pytest.mark.parametrize("options", [{}, {"x-guidance": {"whitespace_pattern": r"\s+"}}])
async def test_model_that_loves_whitespace_still_finishes(folder, options):
    schema = record(a={"const": [1, 2]}, b={"type": "null"}) | options
    bias = dict.fromkeys((byte_level_tokenizer().encode(space)[0] for space in " \n\t\r"), 100)
    async with serve(folder) as backend:
        reply = await ask(
            backend, PROMPT, grammar={"type": "json", "value": schema}, logit_bias=bias, max_new_tokens=50
        )
    assert reply.text == '{"a": [1, 2], "b": null}'


async def test_bad_grammars_fail_alone(folder, llama):
    schemas = [{"type": "nope"}, {"$ref": "#/nowhere"}, {"type": "integer", "minimum": 3, "maximum": 1}]
    bad = [{"type": "regex", "value": "a(b"}, *({"type": "json", "value": schema} for schema in schemas)]
    async with serve(folder) as backend:
        asks = [ask(backend, PROMPT), *(ask(backend, PROMPT, grammar=each) for each in bad)]
        good, *errors = await asyncio.gather(*asks, return_exceptions=True)
    assert good.ids == generate(llama, PROMPT)
    assert [(type(error), str(error)[:9]) for error in errors] == [(InvalidRequest, "grammar: ")] * len(bad)


async def test_grammar_that_grows_too_complex_mid_reply_fails_alone(folder, llama, monkeypatch):
    monkeypatch.setattr(
        grammar, "LLParserLimits", lambda **given: LLParserLimits(max_lexer_states=30, **given)
    )
    long, started = {"type": "regex", "value": "[ab]{200}"}, asyncio.Event()
    async with serve(folder) as backend:
        asks = ask(backend, PROMPT), ask(backend, PROMPT, grammar=long, max_new_tokens=200, started=started)
        good, error = await asyncio.gather(*asks, return_exceptions=True)
    assert good.ids == generate(llama, PROMPT)
    assert (type(error), started.is_set()) == (InvalidRequest, True)


async def test_other_streams_flow_while_a_grammar_compiles(folder, monkeypatch):
    release, definition = threading.Event(), grammar._definition
    monkeypatch.setattr(grammar, "_definition", lambda given: release.wait(DEADLINE) and definition(given))
    async with serve(folder) as backend:
        constrained = asyncio.create_task(ask(backend, PROMPT, **JSON))
        await asyncio.sleep(0)
        await soon(ask(backend, PROMPT))
        assert not constrained.done()
        release.set()
        jsonschema.validate(json.loads((await constrained).text), CALLS)
