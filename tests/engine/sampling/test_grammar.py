"""A random model knows no JSON, so whatever is valid here is the grammar's doing."""

import asyncio
import copy
import json
import re
import signal

import jsonschema
import psutil
import pytest
from tokenizers import decoders

from harness.engine import ask, generate, random_prompts, serve
from harness.schemas import chain_of_definitions, optional_properties, record
from harness.tiny_models import byte_fallback_tokenizer, byte_level_tokenizer, save_model
from harness.waiting import soon, until
from worker.engine.sampling import grammar
from worker.errors import FatalError, InvalidRequest, UnsupportedOption
from worker.interface import Token

(PROMPT,) = random_prompts(10)


CALLS = {
    "anyOf": [
        record(name={"const": "weather"}, arguments=record(city={"type": "string", "maxLength": 6})),
        record(name={"const": "dice"}, arguments=record(sides={"enum": [6, 20]}, fair={"type": "boolean"})),
    ]
}
JSON = {"grammar": {"type": "json", "value": CALLS}, "max_new_tokens": 150}
YES_OR_NO = {"grammar": {"type": "regex", "value": "yes|no"}}
UNHURRIED = {"settings": {"grammar_seconds": "600"}}


def constrained(schema):
    return {"grammar": {"type": "json", "value": schema}}


def servers():
    return [child for child in psutil.Process().children() if "grammar_server" in " ".join(child.cmdline())]


def server():
    (found,) = servers()
    return found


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
    monkeypatch.setitem(grammar.PARSER_LIMITS, "max_lexer_states", 30)
    long, started = {"type": "regex", "value": "[ab]{200}"}, asyncio.Event()
    async with serve(folder) as backend:
        asks = ask(backend, PROMPT), ask(backend, PROMPT, grammar=long, max_new_tokens=200, started=started)
        good, error = await asyncio.gather(*asks, return_exceptions=True)
    assert good.ids == generate(llama, PROMPT)
    assert (type(error), started.is_set()) == (InvalidRequest, True)


@pytest.mark.parametrize(
    "schema", [chain_of_definitions(2000), optional_properties()], ids=["stack overflow", "quadratic"]
)
async def test_grammar_that_kills_its_compiler_is_refused_with_the_limits(folder, schema):
    async with serve(folder) as backend:
        with pytest.raises(InvalidRequest, match=r"^grammar: it is too complex. .* 1 s of CPU .* 256 MiB"):
            await soon(ask(backend, PROMPT, **constrained(schema)))
        assert (await ask(backend, PROMPT, **YES_OR_NO)).text in ("yes", "no")


async def test_grammar_that_needs_too_much_memory_is_refused(folder, monkeypatch):
    large = constrained({"enum": [f"{n:0200}" for n in range(10_000)]})
    async with serve(folder, **UNHURRIED) as backend:
        assert (await ask(backend, PROMPT, **large)).text.startswith('"0')
    monkeypatch.setattr(grammar, "MAX_GRAMMAR_BYTES", 8 * 2**20)
    async with serve(folder, **UNHURRIED) as backend:
        with pytest.raises(InvalidRequest, match=" 8 MiB"):
            await soon(ask(backend, PROMPT, **large))
        assert (await ask(backend, PROMPT, **YES_OR_NO)).text in ("yes", "no")


async def test_heavy_grammars_hold_nobody_up_and_stop_at_a_cancel(folder, llama):
    async with serve(folder, **UNHURRIED) as backend:
        await ask(backend, PROMPT, **YES_OR_NO)
        await until(lambda: not server().children())
        schema = constrained(optional_properties())
        heavy = [asyncio.create_task(ask(backend, PROMPT, **schema)) for _ in range(2)]
        await until(lambda: len(server().children()) == 2)
        assert (await soon(ask(backend, PROMPT, **YES_OR_NO))).text in ("yes", "no")
        assert (await soon(ask(backend, PROMPT))).ids == generate(llama, PROMPT)
        await until(lambda: [child.nice() for child in server().children()] == [10, 10])
        assert all(task.cancel() for task in heavy)
        await asyncio.wait(heavy)
        await until(lambda: not server().children())


@pytest.mark.parametrize("ending", ["resumed", "cancelled", "killed"])
async def test_reply_whose_mask_is_late_sits_steps_out(folder, llama, ending):
    long = {"grammar": {"type": "regex", "value": "[ab]{120}"}, "max_new_tokens": 121}
    async with serve(folder) as backend:
        started = asyncio.Event()
        late = asyncio.create_task(ask(backend, PROMPT, started=started, **long))
        await soon(started.wait())
        (matcher,) = server().children()
        matcher.suspend()
        try:
            assert (await soon(ask(backend, PROMPT))).ids == generate(llama, PROMPT)
            assert (await soon(ask(backend, PROMPT, **YES_OR_NO))).text in ("yes", "no")
            assert not late.done()
            if ending == "cancelled":
                late.cancel()
        finally:
            matcher.send_signal(signal.SIGKILL if ending == "killed" else signal.SIGCONT)
        await soon(asyncio.wait([late]))
        await until(lambda: not server().children())
        if ending == "resumed":
            assert late.result().ids == (await ask(backend, PROMPT, **long)).ids
        elif ending == "killed":
            assert isinstance(late.exception(), InvalidRequest)


async def test_server_outlives_a_signal_to_drain_and_its_death_is_fatal(folder):
    async with serve(folder) as backend:
        await ask(backend, PROMPT, **YES_OR_NO)
        process = server()
        process.terminate()
        assert (await ask(backend, PROMPT, **YES_OR_NO)).text in ("yes", "no")
        process.kill()
        await until(lambda: process.status() == psutil.STATUS_ZOMBIE)
        with pytest.raises(FatalError, match="grammar server"):
            await ask(backend, PROMPT, **YES_OR_NO)
        with pytest.raises(FatalError):
            await backend.ready()


async def test_first_grammars_start_one_server_even_if_the_very_first_is_cancelled(folder):
    async with serve(folder) as backend:
        await ask(backend, PROMPT)
        assert not servers()
        first, *others = [asyncio.create_task(ask(backend, PROMPT, **YES_OR_NO)) for _ in range(3)]
        await until(servers)
        first.cancel()
        assert {reply.text for reply in await soon(asyncio.gather(*others))} <= {"yes", "no"}
        assert len(servers()) == 1
    assert not servers()


async def test_tokenizer_that_llguidance_cannot_read_refuses_grammars_and_nothing_else(llama, tmp_path, logs):
    tokenizer = copy.deepcopy(byte_level_tokenizer())
    tokenizer.backend_tokenizer.decoder = decoders.WordPiece()
    async with serve(save_model(llama, tmp_path, tokenizer)) as backend:
        for _ in range(2):
            with pytest.raises(UnsupportedOption, match=r"^grammar: "):
                await ask(backend, PROMPT, **YES_OR_NO)
        await backend.ready()
        assert (await ask(backend, PROMPT)).ids == generate(llama, PROMPT)
    assert sum("Grammars do not work with this tokenizer" in line for line in logs) == 1
