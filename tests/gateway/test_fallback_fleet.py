"""Outages and fallback, with a real worker process whose model server dies and comes back."""

import asyncio

from harness import processes
from harness.gateway import HI
from harness.openai_server import OpenAiServer
from harness.waiting import until
from tests.gateway.rig import MODEL, bearer, key

MOVES, STAYS = key("moves"), key("stays", models=["large"])


async def test_requests_leave_a_model_while_its_server_is_dead(rig):
    async def ask(api_key, **more):
        body = {"model": "large", "messages": HI, "max_tokens": 20} | more
        return await rig.ask("POST", "/v1/chat/completions", body, headers=bearer(api_key))

    async def answer_as_the_spare():
        script = await rig.claim()
        await script.say("From the spare")
        await script.end()

    async def is_back():
        return (await ask(STAYS)).status == 200

    await rig.new_gateway(keys=[MOVES, STAYS], fallback={"large": MODEL}, queue=["large"])
    remote = {"backend": "openai", "served_name": "large", "retry_timeout": 1}
    async with (
        OpenAiServer(hold_after=3) as server,
        processes.worker(coordinator=rig.redis.url, backend_url=server.url, **remote),
    ):
        in_mid_reply = rig.start(ask(MOVES))
        await until(lambda: server.held_streams)
        await server.stop()
        await answer_as_the_spare()

        moved, refused, _ = await asyncio.gather(ask(MOVES), ask(STAYS, stream=True), answer_as_the_spare())
        for answer in (await in_mid_reply, moved):
            assert answer.json["model"] == MODEL
            assert answer.json["choices"][0]["message"]["content"] == "From the spare"
        assert (refused.status, refused.json["error"]["code"]) == (503, "backend_unavailable")

        server.release()
        await server.start()
        await until(is_back)
        assert (await ask(MOVES)).json["model"] == "large"
