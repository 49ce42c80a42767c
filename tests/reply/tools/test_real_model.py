"""The real model calls tools under the engine's grammars."""

import asyncio
import json

import jsonschema_rs

from harness.models import SMOLLM
from tests.support import tokenizers
from tests.support.families import template_of
from tests.support.replies import MemoryJob, request, services
from worker.backends.base import BackendOptions
from worker.backends.local import LocalBackend
from worker.plugins.base import SelectedTools, ToolSpec
from worker.prompting.template import ChatTemplate
from worker.protocol import ToolCallResponse, ToolResultResponse
from worker.reply.run import ReplyRun
from worker.reply.watchdog import Timeouts


class Fixed:
    def __init__(self, name, description, result, **properties):
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        self.spec = ToolSpec(name=name, description=description, parameters=schema)
        self.result = result

    async def __call__(self, arguments, context):
        return self.result


TOOLS = {
    tool.spec.name: tool
    for tool in (
        Fixed(
            "weather",
            "The weather in a city.",
            "It is 17 degrees.",
            city={"type": "string"},
            unit={"enum": ["C", "F"]},
        ),
        Fixed("add", "Adds two integers.", "The sum is 17.", a={"type": "integer"}, b={"type": "integer"}),
    )
}
QUESTIONS = [
    "How warm is it in Oslo?",
    "What is 8 plus 9?",
    "Weather in Lima, please.",
    "Add 12 and 5.",
    "Hello!",
]


class Toolbox:
    async def select(self, request):
        return SelectedTools(TOOLS)


class Recording(LocalBackend):
    """Notes each prompt, and keeps answers short to save time."""

    prompts = ()

    def stream(self, request):
        if request.parameters.grammar is None:
            self.prompts += (request.inputs,)
            request.parameters = request.parameters.model_copy(update={"max_new_tokens": 2})
        return super().stream(request)


async def test_50_of_50_required_calls_are_valid_and_their_results_reach_the_next_turn():
    template = ChatTemplate(tokenizers.plain(SMOLLM))
    jobs = [
        MemoryJob(request(QUESTIONS[seed % 5], plugins=list(TOOLS), tool_choice="required", seed=seed))
        for seed in range(50)
    ]
    async with Recording(BackendOptions(model=SMOLLM, concurrency=50, threads=1)) as backend:
        shared = await services(
            backend, template=template, toolbox=Toolbox(), timeouts=Timeouts(first_token=300)
        )
        await asyncio.gather(*(ReplyRun(shared, job).run() for job in jobs))

    for job in jobs:
        [called], [result] = job.of(ToolCallResponse), job.of(ToolResultResponse)
        tool = TOOLS[called.call.name]
        jsonschema_rs.validate(tool.spec.parameters, called.call.arguments)
        assert (result.content, job.final.finish_reason in ("length", "eos_token")) == (tool.result, True)
    assert ["17" in template.decode(ids).partition("<tool_response>\n")[2] for ids in backend.prompts] == [
        True
    ] * 50


async def test_the_engine_constrains_an_answer_after_a_thought_and_a_successor_goes_on_with_it():
    tokenizer = tokenizers.plain(SMOLLM)
    # The model never closes a thought of its own accord, so it is closed where the model ends its turn.
    template = template_of(tokenizer.chat_template + "<think>", tokenizer)
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    grammar = {"type": "json", "value": {**schema, "additionalProperties": False}}
    asked = request("What is the capital of France?", grammar=grammar, do_sample=False, max_new_tokens=80)
    async with LocalBackend(BackendOptions(model=SMOLLM, threads=1)) as backend:
        shared = await services(backend, template=template, timeouts=Timeouts(first_token=300))
        await ReplyRun(shared, whole := MemoryJob(asked)).run()
        for history in (whole.events[:5], whole.events[:-4]):
            await ReplyRun(shared, continued := MemoryJob(asked, history)).run()
            assert (continued.final.text, continued.final.reasoning) == (
                whole.final.text,
                whole.final.reasoning,
            )
    assert (json.loads(whole.final.text), "Paris" in whole.final.reasoning) == ({"city": "Paris"}, True)
