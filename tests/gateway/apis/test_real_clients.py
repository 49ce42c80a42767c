"""The real clients, against a gateway process, a real Redis and the real model.

The right text is what the Python client gets from the same worker for the same options.
"""

import asyncio
import json
import re
import sys

import huggingface_hub.errors
import openai
import pydantic
import pytest
import pytest_asyncio

from harness.gateway import gateway_process
from harness.models import SMOLLM
from harness.processes import ROOT, worker
from harness.waiting import soon
from tests.gateway.peers import both_ways, call, hub_client, openai_client, text_generation, tgi_client
from worker import Client

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20"),
]

STORY = [{"role": "user", "content": "Tell a story."}]
PROMPT = "One, two, three,"
LENGTH = 8
SAMPLING = {"seed": 5, "temperature": 1.3, "top_p": 0.95, "frequency_penalty": 0.5}
CHAT_SAMPLING = SAMPLING | {"presence_penalty": 0.5}
TGI_SAMPLING = SAMPLING | {
    "top_k": 40,
    "typical_p": 0.9,
    "repetition_penalty": 1.2,
    "watermark": True,
    "truncate": 4,
}
VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "report", "description": "Reports.", "parameters": VERDICT}}
]
CALLS = ({"ok": True}, {"ok": False})


class Verdict(pydantic.BaseModel):
    ok: bool


class Fleet:
    def __init__(self, url, client):
        self.url, self._client, self._known = url, client, {}

    async def direct(self, input, **options):
        if (name := repr((input, options))) not in self._known:
            reply = await self._client.submit(input, model=SMOLLM, **{"max_new_tokens": LENGTH} | options)
            self._known[name] = await reply.result()
        return self._known[name]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def fleet(redis):
    async with (
        worker(coordinator=redis.url, model=SMOLLM, tools=["calculator"], threads=1, wait=False) as model,
        gateway_process(redis) as gateway,
        Client(redis.url) as client,
    ):
        await model.ready()
        yield Fleet(gateway.url, client)


def chat_text(chunks, index=0):
    return "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == index)


@both_ways
async def test_openai_chats(fleet, way):
    first = await fleet.direct(STORY, **CHAT_SAMPLING)
    second = await fleet.direct(STORY, **CHAT_SAMPLING | {"seed": 6})
    assert first.text != second.text
    options = {
        "model": SMOLLM,
        "messages": STORY,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 3,
        **CHAT_SAMPLING,
    }
    async with openai_client(fleet.url, way) as client:
        create = client.chat.completions.create
        whole = await call(create, **options, max_completion_tokens=LENGTH)
        chunks = await call(
            create, **options, max_tokens=LENGTH, stream=True, stream_options={"include_usage": True}
        )

    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert [choice.message.content for choice in whole.choices] == [first.text, second.text]
    assert [chat_text(chunks, 0), chat_text(chunks, 1)] == [first.text, second.text]
    assert whole.choices[0].finish_reason == "length"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        first.usage.prompt_tokens,
        2 * LENGTH,
    )
    assert chunks[-1].usage == whole.usage
    scores = whole.choices[0].logprobs.content
    assert "".join(score.token for score in scores) == first.text
    assert all(score.logprob < 0 and len(score.top_logprobs) == 3 for score in scores)


@both_ways
async def test_openai_steers_and_constrains(fleet, way):
    brief = [{"role": "system", "content": "Be brief."}, *STORY]
    expected = (await fleet.direct(brief, temperature=0)).text
    stop = expected.split()[2]
    parts = [{"role": "developer", "content": "Be brief."}]
    parts.append({"role": "user", "content": [{"type": "text", "text": "Tell a story."}]})
    options = {"model": SMOLLM, "messages": parts, "temperature": 0}
    async with openai_client(fleet.url, way) as client:
        chat = client.chat.completions
        stopped = await call(chat.create, **options, max_tokens=LENGTH, stop=stop)
        biased = await call(chat.create, **options, max_tokens=3, logit_bias={"17": 100})
        parsed = await call(chat.parse, **options, max_tokens=20, response_format=Verdict)
        some_json = await call(chat.create, **options, max_tokens=2, response_format={"type": "json_object"})
        with pytest.raises(openai.BadRequestError) as overflow:
            await call(
                chat.create, model=SMOLLM, messages=[{"role": "user", "content": "a b " * 9000}], stream=True
            )
        models = await call(client.models.list)
        model = await call(client.models.retrieve, SMOLLM)

    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == (
        expected.split(stop)[0],
        "stop",
    )
    assert biased.choices[0].message.content == "!!!"
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    assert some_json.choices[0].message.content.startswith("{")
    assert overflow.value.code == "context_overflow"
    assert [(listed.id, listed.tools) for listed in models.data] == [(model.id, ["calculator"])]


@both_ways
async def test_openai_completes(fleet, way):
    texts = [(await fleet.direct(PROMPT, **SAMPLING | {"seed": seed})).text for seed in (5, 6, 7)]
    options = {"model": SMOLLM, "prompt": PROMPT, "max_tokens": LENGTH, **SAMPLING}
    async with openai_client(fleet.url, way) as client:
        create = client.completions.create
        three = await call(create, **options, n=3, logprobs=2)
        best = await call(create, **options, best_of=3)
        chunks = await call(create, **options, echo=True, logprobs=0, stream=True)
        scored = await call(
            create, **options | {"max_tokens": 0, "prompt": [PROMPT, "A b"]}, echo=True, logprobs=0
        )

    def mean(choice):
        return sum(choice.logprobs.token_logprobs) / len(choice.logprobs.tokens)

    assert [choice.text for choice in three.choices] == texts
    assert [choice.text for choice in best.choices] == [max(three.choices, key=mean).text]
    assert all(len(top) in (2, 3) for top in three.choices[0].logprobs.top_logprobs)
    assert "".join(chunk.choices[0].text for chunk in chunks) == PROMPT + texts[0]
    assert (
        "".join(token for chunk in chunks for token in chunk.choices[0].logprobs.tokens) == PROMPT + texts[0]
    )
    assert [choice.text for choice in scored.choices] == [PROMPT, "A b"]
    scores = scored.choices[0].logprobs
    assert (scores.tokens[:3], scores.text_offset[:3]) == (["One", ",", " two"], [0, 3, 4])
    assert scores.token_logprobs[0] is None
    assert all(logprob < 0 for logprob in scores.token_logprobs[1:])
    assert scored.usage.completion_tokens == 0


@both_ways
async def test_openai_runs_its_own_tool(fleet, way):
    options = {"model": SMOLLM, "tools": TOOLS, "temperature": 0, "parallel_tool_calls": False}
    named = {"type": "function", "function": {"name": "report"}}
    async with openai_client(fleet.url, way) as client:
        create = client.chat.completions.create
        [choice] = (await call(create, **options, messages=STORY, tool_choice="required")).choices
        chunks = await call(create, **options, messages=STORY, tool_choice=named, stream=True)
        [made] = choice.message.tool_calls
        result = {"role": "tool", "tool_call_id": made.id, "content": "Reported."}
        after = await call(
            create, **options, messages=[*STORY, choice.message, result], tool_choice="none", max_tokens=3
        )

    assert (choice.finish_reason, made.function.name) == ("tool_calls", "report")
    assert json.loads(made.function.arguments) in CALLS
    [[streamed]] = [
        chunk.choices[0].delta.tool_calls for chunk in chunks if chunk.choices[0].delta.tool_calls
    ]
    assert (streamed.index, streamed.function.arguments) == (0, made.function.arguments)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    assert after.choices[0].message.content


async def test_plugins_names_a_tool_of_the_worker(fleet):
    async with openai_client(fleet.url, "async") as client:
        options = {
            "model": SMOLLM,
            "messages": [{"role": "user", "content": "What is 6*7?"}],
            "temperature": 0,
        }
        extra = {"plugins": ["calculator"], "plugin_max_depth": 1}
        raw = await client.chat.completions.with_raw_response.create(
            **options, max_tokens=40, tool_choice="required", parallel_tool_calls=False, extra_body=extra
        )
        reply = await client.get(f"/replies/{raw.headers['X-Reply-Id']}", cast_to=object)

    assert raw.parse().choices[0].message.tool_calls is None
    assert reply["messages"][0]["tool_calls"][0]["function"]["name"] == "calculator"
    assert reply["messages"][1]["role"] == "tool"


@both_ways
async def test_hub_client_generates(fleet, way):
    expected = await fleet.direct(PROMPT, **TGI_SAMPLING)
    greedy = await fleet.direct(PROMPT, do_sample=False)
    options = {
        "max_new_tokens": LENGTH,
        "do_sample": True,
        "details": True,
        "top_n_tokens": 2,
        **TGI_SAMPLING,
    }
    async with hub_client(fleet.url, way) as client:
        generate = client.text_generation
        whole = await call(generate, PROMPT, **options, decoder_input_details=True, return_full_text=True)
        events = await call(generate, PROMPT, **options, stream=True)
        pieces = await call(generate, PROMPT, max_new_tokens=LENGTH, stream=True)
        stopped = await call(generate, PROMPT, max_new_tokens=LENGTH, stop=["five"])
        best = await call(generate, PROMPT, max_new_tokens=2, do_sample=True, best_of=2, details=True)
        digits = await call(generate, PROMPT, grammar={"type": "regex", "value": "[0-9]{3}"})
        with pytest.raises(huggingface_hub.errors.ValidationError, match="adapter_id"):
            await call(generate, PROMPT, adapter_id="some/lora")
        assert await call(client.health_check)
        assert (await call(client.get_endpoint_info))["model_id"] == SMOLLM

    assert whole.generated_text == PROMPT + expected.text
    assert (len(whole.details.prefill), len(whole.details.tokens), whole.details.seed) == (4, LENGTH, 5)
    assert [event.token.id for event in events] == [token.id for token in whole.details.tokens]
    assert (events[-1].generated_text, events[-1].details.finish_reason) == (expected.text, "length")
    assert "".join(pieces) == greedy.text
    assert stopped == greedy.text[: greedy.text.index("five")]
    assert len(best.details.best_of_sequences) == 1
    assert re.fullmatch("[0-9]{3}", digits)


@both_ways
async def test_hub_client_chats(fleet, way):
    expected = await fleet.direct(STORY, **CHAT_SAMPLING)
    options = {
        "max_tokens": LENGTH,
        "logprobs": True,
        "top_logprobs": 2,
        "n": 1,
        "stop": ["§"],
        **CHAT_SAMPLING,
    }
    schema = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}
    async with hub_client(fleet.url, way) as client:
        chat = client.chat_completion
        whole = await call(chat, STORY, **options)
        chunks = await call(
            chat, STORY, **options, model=SMOLLM, stream=True, stream_options={"include_usage": True}
        )
        biased = await call(chat, STORY, max_tokens=2, logit_bias=[0.0] * 17 + [100.0])
        constrained = await call(chat, STORY, response_format=schema)
        calling = await call(
            chat, STORY, tools=TOOLS, tool_choice="required", tool_prompt="Report once.", temperature=0
        )

    assert whole.choices[0].message.content == chat_text(chunks) == expected.text
    assert len(whole.choices[0].logprobs.content[0].top_logprobs) == 2
    assert chunks[-1].usage.completion_tokens == LENGTH
    assert biased.choices[0].message.content == "!!"
    assert json.loads(constrained.choices[0].message.content) in CALLS
    assert json.loads(calling.choices[0].message.tool_calls[0].function.arguments) in CALLS


@both_ways
async def test_text_generation_generates(fleet, way):
    client, types = tgi_client(fleet.url, way), text_generation().types
    expected = await fleet.direct(PROMPT, **TGI_SAMPLING)
    options = {"max_new_tokens": LENGTH, "do_sample": True, "top_n_tokens": 2, **TGI_SAMPLING}
    whole = await call(client.generate, PROMPT, **options, decoder_input_details=True)
    events = await call(client.generate_stream, PROMPT, **options, return_full_text=True)
    stopped = await call(client.generate_stream, PROMPT, stop_sequences=["five"])
    best = await call(client.generate, PROMPT, max_new_tokens=4, temperature=1.5, best_of=3)
    grammar = types.Grammar(type="json", value=json.dumps(VERDICT))
    constrained = await call(client.generate, PROMPT, grammar=grammar)
    with pytest.raises(text_generation().errors.ValidationError):
        await call(client.generate_stream, "a b " * 9000)

    assert whole.generated_text == "".join(token.text for token in whole.details.tokens) == expected.text
    assert (whole.details.generated_tokens, len(whole.details.prefill)) == (LENGTH, 4)
    assert (
        [len(top) for top in whole.details.top_tokens]
        == [len(event.top_tokens) for event in events]
        == [2] * LENGTH
    )
    assert events[-1].generated_text == PROMPT + expected.text
    assert (stopped[-1].generated_text, stopped[-1].details.finish_reason) == (" four, ", "stop_sequence")
    candidates = [best.details, *best.details.best_of_sequences]
    means = [sum(token.logprob for token in one.tokens) / len(one.tokens) for one in candidates]
    assert means == sorted(means, reverse=True)
    assert len({one.seed for one in candidates}) == 3
    assert json.loads(constrained.generated_text) in CALLS
    last = constrained.details.tokens[-1]
    assert (constrained.details.finish_reason, last.special, last.text) == ("eos_token", True, "<|im_end|>")


@both_ways
async def test_text_generation_chats(fleet, way):
    client = tgi_client(fleet.url, way)
    sampling = CHAT_SAMPLING | {"repetition_penalty": 1.2}
    expected = await fleet.direct(STORY, **sampling)
    options = {
        "max_tokens": LENGTH,
        "logprobs": True,
        "top_logprobs": 2,
        "n": 2,
        "logit_bias": [0.0],
        **sampling,
    }
    whole = await call(client.chat, STORY, **options)
    chunks = await call(client.chat, STORY, **options, stream=True)
    calling = await call(client.chat, STORY, tools=TOOLS, tool_choice="report", temperature=0)
    call_chunks = await call(
        client.chat, STORY, tools=TOOLS, tool_choice="report", temperature=0, stream=True
    )

    assert whole.choices[0].message.content == chat_text(chunks) == expected.text
    assert whole.choices[1].message.content == chat_text(chunks, 1) != expected.text
    arguments = calling.choices[0].message.tool_calls[0]["function"]["arguments"]
    assert json.loads(arguments) in CALLS
    assert call_chunks[0].choices[0].delta.tool_calls.function.arguments == arguments


async def test_the_example_in_the_manual_prints_an_answer(fleet):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/http-api.md").read_text(), re.DOTALL)
    example = example.replace("http://127.0.0.1:8000", fleet.url).replace("stream=", "max_tokens=5, stream=")
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", example, stdout=asyncio.subprocess.PIPE
    )
    printed, _ = await soon(process.communicate())
    assert (process.returncode, bool(printed.strip())) == (0, True)
