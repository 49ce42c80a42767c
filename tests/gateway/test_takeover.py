"""A real gateway and real workers in front of a model server's stand-in, read by OpenAI's SDK."""

from itertools import count

from harness.fleet import MODEL, Fleet
from harness.gateway import HI, gateway_process
from harness.model_server import END_OF_THOUGHT
from harness.openai_server import OpenAiServer
from harness.waiting import soon
from tests.gateway.peers import openai_client


async def test_a_kill_during_reasoning_ends_the_sdks_stream_with_the_right_answer(redis):
    redis.call("FLUSHALL")
    tries = count(1)

    def think_anew(inputs, parameters):
        return [f"Try {next(tries)}:", " six", " sevens.", END_OF_THOUGHT, "It is", " 42."]

    async with (
        OpenAiServer(flavor="sglang", thinks=True, generate=think_anew) as server,
        Fleet(redis.url, backend="openai", backend_url=server.url, tokenizer="none") as fleet,
        gateway_process(redis) as gateway,
        openai_client(gateway.url, "async") as client,
    ):
        victim = await fleet.start()
        tries, server.hold_after = count(1), 2
        stream = await client.chat.completions.create(model=MODEL, messages=HI, stream=True)
        choices = [(await soon(anext(stream))).choices[0] for _ in range(2)]
        await victim.kill()
        server.release()
        await fleet.start()
        choices += [chunk.choices[0] async for chunk in stream]

    thought = "".join(getattr(choice.delta, "reasoning_content", "") for choice in choices)
    assert thought == "Try 1: six\n\nTry 2: six sevens."
    assert "".join(choice.delta.content or "" for choice in choices) == "It is 42."
    assert choices[-1].finish_reason == "stop"
