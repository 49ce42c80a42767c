"""A stand-in for Text Generation Inference that refuses what the real one refuses.

async with TgiServer(hold_after=3) as server:
    server.faults.append(ErrorEvent("overloaded", "Model is overloaded"))
    ...                 # the first request to server.url fails, and the next stops after three tokens
    server.release()
"""

import asyncio
import json
import struct
import zlib
from base64 import b64encode
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web


@dataclass(frozen=True)
class Special:
    """A special token. The stand-in takes `EOS` as the end of the reply."""

    text: str


EOS = Special("</s>")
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


@dataclass(kw_only=True)
class TgiServer:
    """Every field can be changed while it runs, except `port` and `route`."""

    generate: object = field(default_factory=babble)
    """`(inputs, parameters)` to an iterable of `str` or `Special`. `EOS` follows the last."""
    count_tokens: object = lambda text: len(text.split())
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
    version: tuple | None = (3, 3)
    """Decides the spelling of /info and of events. `None` is a look-alike without /info."""
    max_input_tokens: int = 4095
    max_total_tokens: int = 8192
    max_concurrent_requests: int = 512
    route: str = "/generate_stream"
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
        app = web.Application(middlewares=[self._front_door], client_max_size=2_000_000)
        app.router.add_get("/health", self._health)
        app.router.add_get("/info", self._info)
        app.router.add_post(self.route, self._generate_stream)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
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
        # Basic authentication is a proxy's, so it covers every route. TGI's own key covers generation.
        if self.basic_auth and given != "Basic " + b64encode(":".join(self.basic_auth).encode()).decode():
            return web.Response(status=401, text="<html>Unauthorized</html>", content_type="text/html")
        if self.loading:
            return web.json_response({"error": "unhealthy", "error_type": "healthcheck"}, status=503)
        if self.key and request.path == self.route and given != f"Bearer {self.key}":
            return web.Response(status=401)
        return await handler(request)

    async def _health(self, request):
        return web.Response()

    async def _info(self, request):
        if self.version is None:
            raise web.HTTPNotFound
        return web.json_response(
            {
                "model_id": self.model_id,
                "version": "{}.{}.0".format(*self.version),
                "max_input_tokens" if self._since(2, 1) else "max_input_length": self.max_input_tokens,
                "max_total_tokens": self.max_total_tokens,
                "max_stop_sequences": 4,
                "max_concurrent_requests": self.max_concurrent_requests,
            }
        )

    def _since(self, *version):
        return self.version is not None and self.version >= version

    async def _generate_stream(self, request):
        body = await _read_body(request)
        received = Received(body["inputs"], body.get("parameters", {}), dict(request.headers))
        fault = self.faults.popleft() if self.faults else self._refusal(received)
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
            for event in self._events(received):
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
                await response.write(self._encode({"error": fault.message, "error_type": fault.error_type}))
            case Raw():
                await response.write(fault.data)
            case Cut():
                request.transport.close()
            case Stall():
                await asyncio.Event().wait()

    def _encode(self, event):
        space = " " if self._since(2, 1) else ""
        return f"data:{space}{json.dumps(event, ensure_ascii=False)}\n\n".encode()

    def _events(self, received):
        parameters, text = received.parameters, ""
        limit = parameters.get("max_new_tokens") or 100
        tokens = iter(self.generate(received.inputs, parameters))
        for index in range(1, limit + 1):
            token = next(tokens, EOS)
            special = isinstance(token, Special)
            spelling = token.text if special else token
            text += "" if special else token
            number = zlib.crc32(spelling.encode()) % 50_000
            event = {
                "index": index,
                "token": {"id": number, "text": spelling, "logprob": -(number % 64) / 16, "special": special},
                "generated_text": None,
                "details": None,
            }
            if index == limit:
                reason = "length"
            elif token == EOS:
                reason = "eos_token"
            elif text.endswith(tuple(parameters.get("stop", ()))):
                reason = "stop_sequence"
            else:
                yield event
                continue
            details = {"finish_reason": reason, "generated_tokens": index, "seed": parameters.get("seed")}
            if self._since(2, 3):
                details["input_length"] = self.count_tokens(received.inputs)
            yield event | {"generated_text": text, "details": details if parameters.get("details") else None}
            return

    def _refusal(self, received):
        if self.open_streams >= self.max_concurrent_requests:
            return ErrorEvent("overloaded", "Model is overloaded")
        problem = next(self._problems(received.inputs, received.parameters), None)
        return problem and ErrorEvent("validation", f"Input validation error: {problem}")

    def _problems(self, inputs, parameters):
        given = {name: value for name, value in parameters.items() if value is not None}
        for name in ("temperature", "repetition_penalty", "top_k", "max_new_tokens"):
            if _float32(given.get(name, 1)) <= 0:
                yield f"`{name}` must be strictly positive"
        for name in ("top_p", "typical_p"):
            if not 0 < _float32(given.get(name, 0.5)) < 1:
                yield f"`{name}` must be > 0.0 and < 1.0"
        if len(given.get("stop", ())) > 4:
            yield "`stop` supports up to 4 stop sequences"
        if given.get("best_of", 1) != 1 or given.get("decoder_input_details"):
            yield "`best_of` and `decoder_input_details` are not supported when streaming tokens"
        if not inputs:
            yield "`inputs` cannot be empty"
        length, new = self.count_tokens(inputs), given.get("max_new_tokens", 100)
        if length + new > self.max_total_tokens:
            yield (
                f"`inputs` tokens + `max_new_tokens` must be <= {self.max_total_tokens}. "
                f"Given: {length} `inputs` tokens and {new} `max_new_tokens`"
            )
        if length > self.max_input_tokens:
            yield f"`inputs` must have less than {self.max_input_tokens} tokens. Given: {length}"


def _float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def _integer(low, high):
    return lambda value: value is None or (type(value) is int and low <= value < high)


_TYPES = {
    **dict.fromkeys(("do_sample", "watermark", "details"), lambda value: type(value) is bool),
    **dict.fromkeys(
        ("temperature", "repetition_penalty", "top_p", "typical_p"),
        lambda value: value is None or type(value) in (int, float),
    ),
    "stop": lambda value: type(value) is list and all(type(stop) is str for stop in value),
    "top_k": _integer(-(2**31), 2**31),
    "max_new_tokens": _integer(0, 2**32),
    "seed": _integer(0, 2**64),
}


async def _read_body(request):
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType
    try:
        body = json.loads(await request.read())
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise web.HTTPBadRequest(text="Failed to parse the request body as JSON") from None
    parameters = body.get("parameters", {}) if isinstance(body, dict) else None
    if not (
        isinstance(parameters, dict)
        and isinstance(body.get("inputs"), str)
        and all(_TYPES[name](value) for name, value in parameters.items() if name in _TYPES)
    ):
        raise web.HTTPUnprocessableEntity(text="Failed to deserialize the JSON body into the target type")
    return body
