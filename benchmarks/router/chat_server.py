"""A vLLM look-alike that does as little as it can, so that the cores are left to what is measured.

A reply's first token goes at once. The rest follow at 20 a second, each in a write of its own. Every
stream has its own millisecond of that period, so no router gets its tokens in batches, as from a GPU.

The first word of the last user message says what the tokens are:

    count   " w0", " w1" and so on. A reply can be continued, on any server
    name    this server's port
    clock   the time of writing, by the monotonic clock
"""

import asyncio
import json
import time
from collections.abc import Iterator

import uvloop

from benchmarks.pacing import keep_pace, pace

MODEL = "bench"
_DOCUMENTS = {
    b"/health": {},
    b"/version": {"version": "0.11.0"},
    b"/v1/models": {
        "object": "list",
        "data": [{"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL, "max_model_len": 2**15}],
    },
}
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_CHUNK = (
    b'{"id":"chatcmpl-5f2b7c0e9a1d4c38b6e0d7a4f1c3928e","object":"chat.completion.chunk",'
    b'"created":1760000000,"model":"bench","choices":[%b]%b}'
)
_CHOICE = b'{"index":0,"delta":%b,"logprobs":null,"finish_reason":%b,"token_ids":%b}'
_USAGE = b',"usage":{"prompt_tokens":10,"completion_tokens":%d,"total_tokens":%d}'


def event(data: bytes) -> bytes:
    """A server-sent event, as one chunk of HTTP."""
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def writes(body: dict, port: int) -> Iterator[bytes]:
    """What is written for each token of a reply."""
    messages, tokens = body["messages"], body["max_tokens"]
    kind = next(it["content"] for it in reversed(messages) if it["role"] == "user").split()[0]
    first = len(messages[-1]["content"].split()) if body.get("continue_final_message") else 0
    role = _CHOICE % (b'{"role":"assistant","content":""}', b"null", b"null")
    data = _STREAM_HEAD + event(_CHUNK % (role, b""))
    for number in range(first, first + tokens):
        word = {"count": f"w{number}", "name": port, "clock": f"{time.monotonic():.4f}"}[kind]
        is_last = number == first + tokens - 1
        ids = b"[%d]" % (1000 + number) if body.get("return_token_ids") else b"null"
        choice = _CHOICE % (f'{{"content":" {word}"}}'.encode(), b'"length"' if is_last else b"null", ids)
        data += event(_CHUNK % (choice, b""))
        if is_last:
            if body.get("stream_options", {}).get("include_usage"):
                data += event(_CHUNK % (b"", _USAGE % (tokens, tokens + 10)))
            data += event(b"[DONE]") + b"0\r\n\r\n"
        yield data
        data = b""


def respond(writer: asyncio.StreamWriter, path: bytes, body: dict) -> None:
    if path == b"/v1/chat/completions" and "messages" in body:
        remaining = writes(body, writer.get_extra_info("sockname")[1])
        writer.write(next(remaining))
        pace(writer.transport, remaining)
        return
    refusal = b"400 Bad Request" if path == b"/v1/chat/completions" else b"404 Not Found"
    status, document = b"200 OK" if path in _DOCUMENTS else refusal, json.dumps(_DOCUMENTS.get(path, {}))
    head = b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % (status, len(document)) + document.encode())


async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            respond(writer, head.split()[1], json.loads(await reader.readexactly(length) or "{}"))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main() -> None:
    server = await asyncio.start_server(handle, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await keep_pace()


if __name__ == "__main__":
    uvloop.run(main())
