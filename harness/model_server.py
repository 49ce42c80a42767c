"""What the stand-ins for model servers share: a scripted model, faults, and a life on a loopback port."""

import asyncio
import json
import re
import zlib
from base64 import b64decode, b64encode
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web


@dataclass(frozen=True)
class Special:
    """A special token. The stand-in takes `EOS` as the end of the reply."""

    text: str


EOS = Special("</s>")
END_OF_THOUGHT = "</think>"
SPLIT_CHARACTER = "🙂"
_WORDS = (" amber", " brook", " cedar", " dune", " ember", " fjord", " grove", " heath", " isle", " jötunn")


def babble(pieces=40):
    """A model of the input text alone: given a prompt and part of its reply, it writes the rest.

    A reply has `pieces` pieces. Each is a word, or, as the 4th of every 8, `SPLIT_CHARACTER` in three
    tokens, of which the first two have no text. Text that ends before that character gets all three.
    """

    def generate(inputs, parameters):
        written, end = 0, len(inputs)
        while piece := next((p for p in (*_WORDS, SPLIT_CHARACTER) if inputs.endswith(p, 0, end)), None):
            written, end = written + 1, end - len(piece)
        state = zlib.crc32(inputs.encode())
        for position in range(written, pieces):
            tokens = ["", "", SPLIT_CHARACTER] if position % 8 == 3 else [_WORDS[state % len(_WORDS)]]
            yield from tokens
            state = zlib.crc32(tokens[-1].encode(), state)

    return generate


def ponders(thought=12, answer=12):
    """A thinking model of the input text alone: `babble`, then `END_OF_THOUGHT`, then more `babble`.

    It is for an `OpenAiServer` that `thinks`. Its answer depends on its whole thought.
    """

    def generate(inputs, parameters):
        if END_OF_THOUGHT not in inputs.rpartition("assistant:")[2]:
            tokens = [*babble(thought)(inputs, parameters), END_OF_THOUGHT]
            yield from tokens
            inputs += "".join(tokens)
        yield from babble(answer)(inputs, parameters)

    return generate


def says(*tokens):
    """A model that always answers with these tokens."""
    return lambda inputs, parameters: tokens


@dataclass(frozen=True)
class ErrorEvent:
    """An error inside a 200 stream, after so many tokens."""

    error_type: str = "generation"
    message: str = "Request failed during generation: Server error: out of memory"
    after: int = 0


@dataclass(frozen=True)
class Cut:
    """The connection drops after so many tokens."""

    after: int = 0


@dataclass(frozen=True)
class Raw:
    """After so many tokens come these bytes, and then a clean end with no final event."""

    data: bytes = b""
    after: int = 0


@dataclass(frozen=True)
class Endless:
    """After so many tokens these bytes come again and again, until the client leaves."""

    data: bytes
    after: int = 0


@dataclass(frozen=True)
class Stall:
    """Silence after so many tokens, until the client leaves."""

    after: int = 0


@dataclass(frozen=True)
class HttpError:
    status: int
    body: str = ""
    content_type: str = "application/json"
    headers: dict = field(default_factory=dict)


@dataclass
class Received:
    inputs: str
    parameters: dict
    headers: dict
    sent: int = 0
    open: bool = True
    held: bool = False
    disconnected: bool = False
    """The client left before the stream's end."""

    @property
    def links(self):
        """The URLs that TGI would take for images, and download unless they are data URLs."""
        return re.findall(r"!\[\]\(([^)]*)\)", self.inputs)

    @property
    def images(self):
        """The bytes of the images in the prompt."""
        return [b64decode(link.partition(",")[2]) for link in self.links if link.startswith("data:image/")]


@dataclass(kw_only=True)
class ModelServer:
    """Every field can be changed while it runs, except `port` and `route`."""

    generate: object = field(default_factory=babble)
    """`(inputs, parameters)` to an iterable of `str` or `Special`. `EOS` follows the last."""
    count_tokens: object = lambda text: len(text.replace(SPLIT_CHARACTER, " 1 2 3").split())
    token_delay: float = 0
    hold_after: int | None = None
    """Streams wait after this many tokens, until `release()`."""
    loading: bool = False
    """Answer 503 to everything. `stop()` and `start()` take it off its port altogether."""
    faults: deque = field(default_factory=deque)
    """Each well-formed generation request takes one from the left."""
    key: str | None = None
    basic_auth: tuple | None = None
    model_id: str = "stand-in/model"
    max_total_tokens: int = 8192
    sees: bool = False
    """The model takes images."""
    max_body: int = 2_000_000
    port: int = 0

    requests: list = field(default_factory=list)
    """Well-formed generation requests, as `Received`."""
    paths: list = field(default_factory=list)
    """The path of every request."""

    def __post_init__(self):
        self.faults = deque(self.faults)
        self._released = asyncio.Event()
        self._runner = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def open_streams(self):
        return sum(request.open for request in self.requests)

    @property
    def held_streams(self):
        return sum(request.open and request.held for request in self.requests)

    @property
    def disconnects(self):
        return sum(request.disconnected for request in self.requests)

    def text_for(self, inputs):
        """The whole of an undisturbed reply."""
        return "".join(token for token in self.generate(inputs, {}) if isinstance(token, str))

    def release(self):
        """Let held streams go on, and hold no more."""
        self.hold_after = None
        self._released.set()
        self._released = asyncio.Event()

    async def start(self):
        app = web.Application(middlewares=[self._front_door], client_max_size=self.max_body)
        app.add_routes(self._routes())
        # A connection that is accepted just as the server stops would otherwise hold that up for a minute.
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]

    async def stop(self):
        """Go down as a killed server does: streams break, and connections are refused."""
        if runner := self._runner:
            self._runner = None
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport is not None:
                    connection.transport.abort()
            await runner.cleanup()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *exc_info):
        await self.stop()

    @web.middleware
    async def _front_door(self, request, handler):
        self.paths.append(request.path)
        given = request.headers.get("Authorization")
        # Basic authentication is a proxy's, so it covers every route. The server's own key covers generation.
        if self.basic_auth and given != "Basic " + b64encode(":".join(self.basic_auth).encode()).decode():
            return web.Response(status=401, text="<html>Unauthorized</html>", content_type="text/html")
        if self.loading:
            return web.json_response({"error": "unhealthy", "error_type": "healthcheck"}, status=503)
        if self.key and request.method == "POST" and given != f"Bearer {self.key}":
            return web.Response(status=401)
        return await handler(request)

    def _tokens(self, inputs, parameters, limit):
        """Each token's count from 1, its fields, and the reason if it is the last."""
        tokens = iter(self.generate(inputs, parameters))
        for index in range(1, limit + 1):
            token = next(tokens, EOS)
            special = isinstance(token, Special)
            text = token.text if special else token
            number = zlib.crc32(text.encode()) % 50_000
            reason = "length" if index == limit else "eos_token" if token == EOS else None
            yield (
                index,
                {"id": number, "text": text, "logprob": -(number % 64) / 16, "special": special},
                reason,
            )
            if reason:
                return

    def _encode(self, event):
        return event if isinstance(event, bytes) else sse(event)

    async def _tokenize_as_tgi(self, request):
        """With a vision model, TGI refuses an image link that has no URL."""
        received = Received((await request.json())["inputs"], {}, {})
        if self.sees and not all(
            link.startswith(("http://", "https://", "data:")) for link in received.links
        ):
            return web.json_response(
                {"error": "invalid image content", "error_type": "validation"}, status=422
            )
        return web.json_response([{"id": n, "text": word} for n, word in enumerate(received.inputs.split())])

    async def _answer(self, request, received, refusal, events):
        """Streams the events, unless the next fault or the refusal gets in the way."""
        fault = self.faults.popleft() if self.faults else refusal
        self.requests.append(received)
        try:
            if isinstance(fault, HttpError):
                return web.Response(
                    status=fault.status,
                    text=fault.body,
                    content_type=fault.content_type,
                    headers=fault.headers,
                )
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for event in events:
                if received.sent == self.hold_after:
                    received.held = True
                    await self._released.wait()
                    received.held = False
                if fault and received.sent == fault.after:
                    await self._misbehave(fault, request, response)
                    break
                await asyncio.sleep(self.token_delay)
                await response.write(self._encode(event))
                received.sent += 1
        except (asyncio.CancelledError, ConnectionError) as error:
            received.disconnected = True
            if isinstance(error, asyncio.CancelledError):
                raise
        finally:
            received.open = False
        return response

    async def _misbehave(self, fault, request, response):
        match fault:
            case ErrorEvent():
                await response.write(self._error_event(fault))
            case Raw():
                await response.write(fault.data)
            case Endless():
                while True:
                    await response.write(fault.data)
                    await asyncio.sleep(0)
            case Cut():
                request.transport.close()
            case Stall():
                await asyncio.Event().wait()


def sse(*events, space=" "):
    return "".join(f"data:{space}{json.dumps(event, ensure_ascii=False)}\n\n" for event in events).encode()


def document(path, describe):
    """A route that answers GET with what the function returns at the time."""

    async def answer(request):
        return web.json_response(describe())

    return web.get(path, answer)
