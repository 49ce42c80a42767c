"""A real model that reads images, behind real worker and gateway processes."""

import asyncio
import json

import openai
import pytest
from PIL import Image

from harness.fleet import Fleet
from harness.gateway import gateway_process
from harness.models import SMOLVLM
from harness.pictures import data_url, image_url, saved
from harness.redis_servers import RedisServer
from harness.waiting import DEADLINE, SECOND, soon

QUESTION = "What color is this image?"
SCHEMA = {
    "type": "object",
    "properties": {"question": {"const": QUESTION}, "color": {"enum": ["red", "green", "blue"]}},
    "required": ["question", "color"],
    "additionalProperties": False,
}
# One tile for each image instead of 17.
OPTIONS = 'image_options={"do_image_splitting": false}'


def chat(picture, question=QUESTION):
    return [{"role": "user", "content": [image_url(data_url(picture)), {"type": "text", "text": question}]}]


def plain(colour, size=(64, 64)):
    return saved(Image.new("RGB", size, colour), "PNG")


async def test_smolvlm_tells_red_from_blue_through_the_gateway_and_through_a_takeover():
    async def ask(picture):
        options = {"model": fleet.model, "temperature": 0, "max_tokens": 8}
        return await client.chat.completions.create(messages=chat(picture), **options)

    async def recite(*, victim=None):
        """The answer has its colour only after the first tokens, so a successor has to see the image too."""
        stream = await client.chat.completions.create(
            model=fleet.model,
            messages=chat(plain("blue")),
            temperature=0,
            stream=True,
            response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
        )
        text = ""
        async for chunk in stream:
            text += chunk.choices[0].delta.content or ""
            if victim and text and victim.returncode is None:
                await victim.kill()
                successors.append(await fleet.start())
        return text

    settings = {
        "model": SMOLVLM,
        "device": "cpu",
        "dtype": "float32",
        "threads": 1,
        "backend_option": OPTIONS,
    }
    successors = []
    with RedisServer() as redis:
        async with (
            Fleet(redis.url, lease=2 * SECOND, **settings) as fleet,
            gateway_process(redis) as gateway,
            openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client,
        ):
            first = await fleet.start()
            assert "runs batched" in first.log
            red, blue = await soon(
                asyncio.gather(ask(plain("red")), ask(plain("blue"))), deadline=4 * DEADLINE
            )
            with pytest.raises(openai.BadRequestError, match="long side"):
                await ask(plain("red", (402, 2)))
            undisturbed = await soon(recite(), deadline=4 * DEADLINE)
            taken_over = await soon(recite(victim=first), deadline=8 * DEADLINE)
            assert "chat_worker_takeovers_total 1.0" in (await successors[0].get("/metrics"))[1]

    answers = [each.choices[0].message.content.lower() for each in (red, blue)]
    assert [("red" in answer, "blue" in answer) for answer in answers] == [(True, False), (False, True)]
    assert red.usage.prompt_tokens == blue.usage.prompt_tokens > 64
    assert taken_over == undisturbed
    assert json.loads(taken_over)["color"] == "blue"
