"""A tenant with an ordinary key, whose requests cost as much as the gateway's limits let them."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Awaitable, Callable

import aiohttp

from harness.chaos.judge import ASKS_FIRST
from harness.chaos.readers import PLAIN, THINKING, key_of

TENANT = "hostile"
MAX_WAITING = 256
"""The gateway's `--max-waiting`, which one flood is enough to pass."""

_MAX_COPIES = 32
_WHILE_REDIS_IS_AWAY = {"queue_unavailable", "queue_full", "reply_not_found", "reply_lost"}
_WHILE_SERVERS_ARE_AWAY = {"backend_unavailable"}
_TOO_MUCH = {"queue_full", "too_many_open_replies", "gateway_busy"}
ALLOWED = {
    "deep schema": {"invalid_request"},
    "wide schema": {"invalid_request"},
    "huge messages": {"context_overflow", "invalid_request", *_TOO_MUCH},
    "huge message, many copies": {"context_overflow", "invalid_request", *_TOO_MUCH},
    "flood": {"answered", *_TOO_MUCH},
}
"""How each attack's requests may end."""


def deep_schema() -> dict:
    """A thousand definitions, each of which refers to the next."""
    chain = {
        f"d{number}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{number + 1}"}}}
        for number in range(1000)
    }
    return {"$ref": "#/$defs/d0", "$defs": {**chain, "d1000": {"type": "null"}}}


def wide_schema(uses: int = 900) -> dict:
    """Many uses of one large constant."""
    properties = {f"p{number}": {"$ref": "#/$defs/bulk"} for number in range(uses)}
    return {"properties": properties, "$defs": {"bulk": {"const": [{"a": 1}] * 3000}}}


def as_format(schema: dict) -> dict:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "f", "schema": schema}}}


def as_tool(schema: dict) -> dict:
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}


class HostileTenant:
    """Makes the attacks of `ALLOWED` on the run's own gateway, and counts how their requests ended."""

    def __init__(self, gateway: aiohttp.ClientSession) -> None:
        self.endings: Counter[tuple[str, str]] = Counter()
        self._gateway = gateway
        # Random, so that compression cannot make it small.
        self._huge_text = random.Random(0).randbytes(1_300_000).hex(" ")

    @property
    def attacks(self) -> dict[str, Callable[[], Awaitable[list[str]]]]:
        return {
            "deep schema": self._deep_schema,
            "huge messages": lambda: self._huge_messages(count=8, copies=1),
            "flood": self._flood,
            "wide schema": self._wide_schema,
            "huge message, many copies": lambda: self._huge_messages(count=1, copies=_MAX_COPIES),
        }

    async def attack(self, name: str) -> None:
        self.endings.update((name, ending) for ending in await self.attacks[name]())

    async def _deep_schema(self) -> list[str]:
        return await self._chat("Hi", **as_format(deep_schema()))

    async def _wide_schema(self) -> list[str]:
        return await self._chat("Hi", **as_tool(wide_schema()))

    async def _huge_messages(self, count: int, copies: int) -> list[str]:
        """Messages of nearly 4 MB, which no model can read."""
        return await self._chat(self._huge_text, count, n=copies)

    async def _flood(self) -> list[str]:
        """More jobs at once than the workers have slots and the queue has room."""
        body = {"model": PLAIN, "prompt": "Flood:", "n": _MAX_COPIES, "max_tokens": 16}
        return await self._post("/v1/completions", body, 3 * MAX_WAITING // _MAX_COPIES)

    async def _chat(self, text: str, count: int = 1, **options: object) -> list[str]:
        body = {"model": THINKING, "messages": [{"role": "user", "content": text}], **options}
        # This tool keeps the job from a worker of the last release, which has no limits.
        body["plugins"] = [ASKS_FIRST]
        return await self._post("/v1/chat/completions", body, count)

    async def _post(self, route: str, body: dict, count: int) -> list[str]:
        """Send a request so many times at once. Returns each one's error code, or `answered`."""
        data = aiohttp.BytesPayload(json.dumps(body).encode(), content_type="application/json")
        headers = {"Authorization": f"Bearer {key_of(TENANT)}"}

        async def post() -> str:
            async with self._gateway.post(route, data=data, headers=headers) as response:
                return "answered" if response.ok else (await response.json())["error"]["code"]

        return await asyncio.gather(*(post() for _ in range(count)))


def unexpected(endings: Counter[tuple[str, str]]) -> list[tuple[str, str]]:
    """The endings that no attack should have, such as an oversized schema that was taken."""
    by_faults = _WHILE_REDIS_IS_AWAY | _WHILE_SERVERS_ARE_AWAY
    return [(name, ending) for name, ending in endings if ending not in ALLOWED[name] | by_faults]
