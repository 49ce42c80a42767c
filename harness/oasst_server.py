"""A stand-in for the Open-Assistant inference server, with the real one's strictness and its flaws.

Leaving its `async with` block fails the test if a worker sent a frame that drops the socket.
"""

import asyncio
import json
import re
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

from harness.waiting import SECOND, until

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_REQUIRED = {
    "pong": {},
    "token": {"text": str, "token_id": int},
    "generated_text": {"text": str, "finish_reason": str},
    "error": {"error": str},
    "safe_prompt": {"safe_prompt": str, "safety_parameters": dict, "safety_label": str, "safety_rots": str},
    "plugin_intermediate": {
        f"current_plugin_{part}": str
        for part in ("thought", "action_taken", "action_input", "action_response")
    },
}
_EXECUTION_DETAILS = {
    "inner_monologue": list,
    "final_tool_output": str,
    "final_prompt": str,
    "final_generation_assisted": bool,
    "status": str,
    "achieved_depth": int | None,
    "error_message": str | None,
}
_USED_PLUGIN = {"name": str | None, "url": str | None, "trusted": bool | None, "execution_details": dict}


class Violation(Exception):
    pass


@dataclass
class Reply:
    """One assistant message, as the server and its client see it."""

    work: dict
    compat_hash: str | None
    state: str = "pending"
    """Then `in_progress`, and in the end `complete`, `aborted_by_worker` or `lost`."""
    tokens: list = field(default_factory=list)
    text: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    safe_prompt: dict | None = None
    plugin_events: list = field(default_factory=list)
    used_plugin: dict | None = None
    workers: list = field(default_factory=list)
    """Each `Peer` that it was sent to."""

    async def ended(self):
        await until(lambda: self.state not in ("pending", "in_progress"))
        return self


@dataclass(eq=False)
class Peer:
    """One worker's connection."""

    socket: object
    handshake: dict
    open: dict = field(default_factory=dict)
    frames: list = field(default_factory=list)
    pings: int = 0
    connected: bool = True

    @property
    def slots(self):
        return self.handshake["config"].get("max_parallel_requests", 1)

    @property
    def compat_hash(self):
        config = self.handshake["config"]["model_config"]
        lengths = f"{config.get('max_total_length', 1024)}-{config.get('max_input_length', 512)}"
        return f"{config['model_id']}-{lengths}-{'q' if config.get('quantized') else 'f'}"

    async def send(self, request_type, **fields):
        await self.socket.send(json.dumps({"id": str(uuid.uuid4()), "request_type": request_type, **fields}))

    def drop(self):
        self.socket.transport.abort()


def work_frame(*turns, level=0, sampling=None, **parameters):
    """A thread whose turns alternate, starting with the user's."""
    messages = [
        {
            "id": str(uuid.uuid4()),
            "role": "assistant" if index % 2 else "prompter",
            "content": content,
            "state": "manual",
        }
        for index, content in enumerate(turns)
    ]
    unset = dict.fromkeys(("top_k", "top_p", "typical_p", "temperature", "repetition_penalty"))
    return {
        "id": str(uuid.uuid4()),
        "request_type": "work",
        "created_at": "2024-01-01T00:00:00",
        "thread": {"messages": messages},
        "parameters": {
            "sampling_parameters": unset | {"max_new_tokens": 1024} | (sampling or {}),
            "do_sample": True,
            "seed": 2**64 - 59,
            **dict.fromkeys(("system_prompt", "user_profile", "user_response_instructions")),
            "plugins": [],
            "plugin_max_depth": 4,
            **parameters,
        },
        "safety_parameters": {"level": level},
    }


@dataclass(kw_only=True)
class OasstServer:
    key: str = "test-key"
    protocol_version: str = "1"
    ping_interval: float = 0.05 * SECOND
    over_dispatch: int = 0
    """How many requests it opens beyond a worker's slots."""
    lag: float = 0
    """How long it takes over each frame. What it has not handled when the socket closes is lost."""
    http_status: int | None = None
    """Answer this in place of the upgrade."""
    port: int = 0

    peers: list = field(default_factory=list)
    attempts: int = 0
    violations: list = field(default_factory=list)
    queue: deque = field(default_factory=deque)

    @property
    def url(self):
        return f"ws://127.0.0.1:{self.port}"

    @property
    def connected(self):
        return [peer for peer in self.peers if peer.connected]

    def ask(self, *turns, compat_hash=None, **options):
        """Queue a message for workers with this hash, or for any. Options are those of `work_frame`."""
        return self.enqueue(work_frame(*turns, **options), compat_hash)

    def enqueue(self, work, compat_hash=None):
        self.queue.append(reply := Reply(work, compat_hash))
        return reply

    async def start(self):
        self._server = await serve(
            self._handle, "127.0.0.1", self.port, process_request=self._route, max_size=16 * 2**20
        )
        self.port = self._server.sockets[0].getsockname()[1]

    async def stop(self):
        for peer in self.connected:
            peer.drop()
        self._server.close()
        await self._server.wait_closed()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *exc_info):
        await self.stop()
        assert self.violations == []

    def _route(self, socket, request):
        self.attempts += 1
        # The real web framework answers 403 to a websocket on a path that it does not know.
        status = self.http_status or (403 if request.path != "/workers/work" else None)
        return status and socket.respond(status, "")

    async def _handle(self, socket):
        headers, peer = socket.request.headers, Peer(socket, {})
        try:
            if headers.get("X-Protocol-Version") != self.protocol_version:
                await peer.send("upgrade_protocol")
                await socket.wait_closed()
            elif headers.get("X-API-Key") != self.key:
                await peer.send("wrong_api_key")
                await socket.wait_closed()
            else:
                peer.handshake = _handshake(await socket.recv())
                self.peers.append(peer)
                await self._serve(peer)
        except Violation as violation:
            self.violations.append(str(violation))
        except ConnectionClosed as closed:
            if closed.sent is not None and closed.sent.code == 1009:
                self.violations.append("an oversized frame")
        finally:
            self._settle(peer)

    async def _serve(self, peer):
        clock = asyncio.get_running_loop().time
        active = clock()
        while True:
            while len(peer.open) < peer.slots + self.over_dispatch and (reply := self._dequeue(peer)):
                request_id = str(uuid.uuid4())
                peer.open[request_id] = reply
                reply.state = "in_progress"
                reply.workers.append(peer)
                await peer.socket.send(json.dumps(reply.work | {"id": request_id}))
                active = clock()
            message = None
            with suppress(TimeoutError):
                async with asyncio.timeout(0.005):
                    message = await peer.socket.recv()
            if message is not None:
                await asyncio.sleep(self.lag)
                if self.lag and peer.socket.state is not State.OPEN:
                    return
                self._take(peer, _parse(message))
                active = clock()
            elif clock() - active >= self.ping_interval:
                await peer.send("ping")
                peer.pings += 1
                active = clock()

    def _dequeue(self, peer):
        for index, reply in enumerate(self.queue):
            if reply.compat_hash in (None, peer.compat_hash):
                del self.queue[index]
                return reply
        return None

    def _take(self, peer, frame):
        peer.frames.append(frame)
        kind = frame.get("response_type")
        if kind not in _REQUIRED:
            raise Violation(f"a frame of type {kind}")
        _check_fields(kind, frame, _REQUIRED[kind])
        if kind == "pong":
            return
        if (reply := peer.open.get(frame.get("request_id"))) is None:
            raise Violation(f"{kind} for a request that is not open")
        if kind == "plugin_intermediate":
            _check_fields(kind, {"text": ""} | frame, {"text": str})
            reply.plugin_events.append(frame)
        if kind in ("token", "plugin_intermediate"):
            reply.tokens.append(frame.get("text", ""))
            return
        if any(_UNSTORABLE.search(text) for text in _strings(frame)):
            raise Violation(f"{kind} with text that cannot be stored")
        if kind == "safe_prompt":
            reply.safe_prompt = frame
            return
        if kind == "error":
            reply.state, reply.error = "aborted_by_worker", frame["error"]
        elif frame["finish_reason"] in ("length", "eos_token", "stop_sequence"):
            reply.used_plugin = _used_plugin(frame)
            reply.state, reply.text, reply.finish_reason = "complete", frame["text"], frame["finish_reason"]
        else:
            raise Violation(f"the finish reason {frame['finish_reason']}")
        del peer.open[frame["request_id"]]

    def _settle(self, peer):
        peer.connected = False
        # With a free slot, the closing connection still waits on the queue, and swallows one message.
        swallows = bool(peer.open) and len(peer.open) < peer.slots
        for reply in peer.open.values():
            if reply.tokens:
                reply.state, reply.error = "aborted_by_worker", "The worker disconnected."
            elif swallows:
                reply.state, swallows = "lost", False
            else:
                reply.state = "pending"
                self.queue.append(reply)


def _check_fields(what, value, fields):
    for name, wanted in fields.items():
        if not isinstance(value.get(name), wanted):
            raise Violation(f"{what} without a valid {name}")


def _used_plugin(frame):
    _check_fields("generated_text", frame, {"used_plugin": dict | None})
    if (used := frame.get("used_plugin")) is not None:
        _check_fields("used_plugin", used, _USED_PLUGIN)
        _check_fields("execution_details", details := used["execution_details"], _EXECUTION_DETAILS)
        if details["status"] not in ("success", "failure"):
            raise Violation(f"the plugin status {details['status']}")
        if not all(isinstance(line, str) for line in details["inner_monologue"]):
            raise Violation("an inner monologue that is not all text")
    return used


def _parse(message):
    with suppress(ValueError):
        if isinstance(message, str) and isinstance(frame := json.loads(message), dict):
            return frame
    raise Violation("a frame that is not a JSON object in text")


def _handshake(message):
    match frame := _parse(message):
        case {"config": {"model_config": {"model_id": str()}}, "hardware_info": dict()}:
            return frame
    raise Violation("a malformed handshake")


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
