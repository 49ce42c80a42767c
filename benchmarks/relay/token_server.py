"""A TGI look-alike that does as little as it can, so that the cores are left to what is measured.

A prompt of "paced" gets 20 tokens a second, and any other as many as the socket takes. Each event
is a write of its own, as from a real server, and its `logprob` is the time of writing, negated.
"""

import asyncio
import json
import time
from collections.abc import Iterator

import uvloop

from benchmarks.pacing import keep_pace, pace
from harness.models import SMOLLM

_INFO = json.dumps({"model_id": SMOLLM, "version": "3.3.0", "max_total_tokens": 2**20}).encode()
_EVENT = (
    b'data: {"index":%d,"token":{"id":%d,"text":" word","logprob":-%.6f,"special":false},'
    b'"generated_text":%s,"details":%s}\n\n'
)
_DETAILS = b'{"finish_reason":"length","generated_tokens":%d,"seed":null}'


def events(tokens: int) -> Iterator[bytes]:
    for index in range(1, tokens + 1):
        ending = (b'"%s"' % (b" word" * tokens), _DETAILS % tokens) if index == tokens else (b"null", b"null")
        event = _EVENT % (index, 1000 + index % 30000, time.monotonic(), *ending)
        yield b"%x\r\n%s\r\n%s" % (len(event), event, b"0\r\n\r\n" * (index == tokens))


async def stream(writer: asyncio.StreamWriter, tokens: int, paced: bool) -> None:
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    if paced:
        pace(writer.transport, events(tokens))
        return
    for event in events(tokens):
        writer.write(event)
        await writer.drain()
        await asyncio.sleep(0)


async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            body = json.loads(await reader.readexactly(length) or "{}")
            if head.startswith(b"post /tokenize"):
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n[]")
            elif "inputs" in body:
                await stream(writer, body["parameters"]["max_new_tokens"], "paced" in body["inputs"])
            else:
                status = b"422 Unprocessable Entity" if length else b"200 OK"
                writer.write(b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(_INFO), _INFO))
    except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):
        writer.close()


async def main() -> None:
    server = await asyncio.start_server(handle, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await keep_pace()


if __name__ == "__main__":
    uvloop.run(main())
