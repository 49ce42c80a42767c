"""The peer: an aiohttp-to-websocket loop that only parses and forwards."""

import asyncio
import json
import sys

import aiohttp
import uvloop
from websockets.asyncio.client import ClientConnection, connect


async def relay(session: aiohttp.ClientSession, url: str, socket: ClientConnection, work: dict) -> None:
    tokens = work["parameters"]["sampling_parameters"]["max_new_tokens"]
    body = {"inputs": work["thread"]["messages"][-1]["content"], "parameters": {"max_new_tokens": tokens}}
    async with session.post(f"{url}/generate_stream", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data:"):
                event = json.loads(line[5:])
                token = event["token"]
                frame = {"text": token["text"], "token_id": token["id"], "log_prob": token["logprob"]}
                await socket.send(json.dumps({"response_type": "token", "request_id": work["id"], **frame}))
    final = {"response_type": "generated_text", "request_id": work["id"], "text": event["generated_text"]}
    await socket.send(json.dumps(final))


async def main(coordinator: str, backend: str) -> None:
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        connect(coordinator, compression=None) as socket,
        asyncio.TaskGroup() as tasks,
    ):
        await socket.send("{}")
        async for message in socket:
            tasks.create_task(relay(session, backend, socket, json.loads(message)))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
