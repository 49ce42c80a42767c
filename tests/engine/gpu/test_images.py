"""A step with an image goes the portable way, and the kernels then read the pages that it wrote."""

import asyncio

from harness import vision_models
from harness.engine import engine_of
from harness.gpu import DEVICE
from tests.engine.test_images import FIRST, chats, logprobs, reference, says
from worker.engine.gpu.runner import GpuRunner


async def test_chat_with_an_image_matches_generate_beside_one_without(tmp_path):
    model, processor = vision_models.gemma3()
    folder = vision_models.save(model, processor, tmp_path)
    asked = [[says("Hi")], [says(FIRST, "What?")]]
    async with chats(folder, device=DEVICE, settings={"gpu_kernels": "on"}) as served:
        assert isinstance(engine_of(served.backend).runner, GpuRunner)
        replies = await asyncio.gather(*(served.ask(chat, max_new_tokens=3) for chat in asked))
    for chat, reply in zip(asked, replies, strict=True):
        _, ids, expected = reference(model, processor, chat)
        assert (reply.ids, logprobs(reply)) == (ids[:3], expected[:3])
