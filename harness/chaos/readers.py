"""The three ways in which a chaos run's replies are asked for and read."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiohttp

from harness.chaos.judge import Call, Shown
from harness.chaos.models import TOOLS
from harness.gateway import events_of
from worker import Client, Reply
from worker.errors import ChatWorkerError, QueueFull
from worker.protocol import Event

PLAIN, THINKING = "plain", "thinking"
"""The served names of the two models."""
MAX_TOKENS = 1000
WITHOUT_KEY = "python"
"""The `user` of the replies that pass no gateway, and so are charged to no key."""
EVENTS_PER_CONNECTION = 13
"""A reader of /v1/replies hangs up after so many events, and resumes."""

_RETRY_DELAY = 0.2
_SERVERS_DOWN = "backend_unavailable"
"""A gateway says so at once while no worker has a backend, if nothing has been generated."""
_REFUSALS = ("queue_full", "queue_unavailable", _SERVERS_DOWN)


class Refused(Exception):
    """The queue was full, or Redis or the model's servers were away. The caller asks again."""

    def __init__(self, code: str, message: str = "") -> None:
        super().__init__(message)
        self.code = code


@dataclass(eq=False, kw_only=True)
class Chat:
    """One request, and how far it has come."""

    prompt: str
    model: str
    tenant: str
    verdict: str = "approve"
    """What its reader says to a request for approval: `approve`, `deny` or `cannot ask`."""
    hesitation: float = 0.0
    """How many seconds it takes over that, so that faults meet paused replies."""
    reply: Reply | None = None
    has_begun: bool = False
    worker: str | None = None
    """The writer of the last event, where the reader is told."""
    cancelled: bool = False
    met_failover: bool = False


def key_of(tenant: str) -> str:
    return f"the-key-of-the-tenant-{tenant}"


class Readers:
    """Each method submits a chat, and returns what its reader got by the end."""

    def __init__(self, client: Client, gateway: aiohttp.ClientSession) -> None:
        self.resumed = 0
        self.decisions: Counter[str] = Counter()
        self.approved: set[str] = set()
        """The prompts of the chats for which an approval has been sent."""
        self._client = client
        self._gateway = gateway

    async def python(self, chat: Chat) -> list[Event]:
        input, tools = (chat.prompt, []) if chat.model == PLAIN else (_messages(chat), list(TOOLS))
        try:
            chat.reply = await self._client.submit(
                input,
                model=chat.model,
                tenant=chat.tenant,
                user=WITHOUT_KEY,
                plugins=tools,
                max_new_tokens=MAX_TOKENS,
            )
        except QueueFull as error:
            raise Refused(error.code, str(error)) from None
        events = []
        async for event in chat.reply:
            events.append(event)
            chat.has_begun, chat.worker = True, event.worker
            if event.type == "approval_request":
                await self._decide(chat, event.call.id, self._decide_in_python)
        return events

    async def openai(self, chat: Chat) -> Shown:
        body = {"stream": True, "stream_options": {"include_usage": True}, **_body(chat)}
        route = "/v1/completions" if chat.model == PLAIN else "/v1/chat/completions"
        shown = Shown(error="the stream has no end")
        async with self._gateway.post(route, json=body, headers=_headers(chat)) as response:
            if response.status != 200:
                return await _failure(response)
            chat.reply = self._client.follow(response.headers["X-Reply-Id"])
            async for _, chunk in events_of(response):
                chat.has_begun = True
                if chunk == "[DONE]":
                    shown.error = None
                elif "error" in chunk:
                    if chunk["error"]["code"] == _SERVERS_DOWN and not (shown.text or shown.reasoning):
                        raise Refused(_SERVERS_DOWN)
                    return Shown(error=chunk["error"]["code"])
                elif chunk.get("usage"):
                    shown.usage = _usage(chunk)
                else:
                    choice = chunk["choices"][0]
                    delta = choice.get("delta", {})
                    shown.text += delta.get("content") or choice.get("text") or ""
                    shown.reasoning += delta.get("reasoning") or ""
        return shown

    async def replies(self, chat: Chat) -> Shown:
        async with self._gateway.post("/v1/replies", json=_body(chat), headers=_headers(chat)) as response:
            if response.status != 201:
                return await _failure(response)
            created = await response.json()
        chat.reply = self._client.follow(created["id"])
        page, last_id = _Page(), ""
        while True:
            async with self._gateway.get(
                created["events_url"], headers={"Last-Event-ID": last_id}
            ) as response:
                if response.status == 503:
                    await asyncio.sleep(_RETRY_DELAY)
                    continue
                if response.status != 200:
                    return Shown(error=f"HTTP {response.status}")
                count = 0
                async for event_id, event in events_of(response):
                    chat.has_begun, chat.worker = True, event.get("worker")
                    last_id, count = event_id or last_id, count + 1
                    if event.get("type") == "approval_request":
                        await self._decide(chat, event["call_id"], self._decide_over_http)
                    if shown := page.apply(event):
                        return shown
                    if count == EVENTS_PER_CONNECTION:
                        break
            self.resumed += 1

    async def _decide(self, chat: Chat, call_id: str, send: Callable[[Chat, str], Awaitable[str]]) -> None:
        """Send the chat's verdict twice at once, as after a double click, until Redis has it."""
        await asyncio.sleep(chat.hesitation)
        self.decisions[chat.verdict] += 1
        if chat.verdict == "approve":
            self.approved.add(chat.prompt)
        while True:
            codes = set(await asyncio.gather(send(chat, call_id), send(chat, call_id))) - {""}
            # After a failover, the new master may have yet to get the request.
            is_early = "call_not_found" in codes and chat.met_failover and not await chat.reply.final()
            if not (is_early or "queue_unavailable" in codes):
                break
            await asyncio.sleep(_RETRY_DELAY)
        if "decision_conflict" in codes or (codes and not (chat.cancelled or chat.met_failover)):
            raise ChatWorkerError(f"A decision was refused with {codes}")

    async def _decide_in_python(self, chat: Chat, call_id: str) -> str:
        """Returns the error's code, if there is one."""
        try:
            await getattr(self._client, chat.verdict)(chat.reply.id, call_id)
        except ChatWorkerError as error:
            return error.code
        return ""

    async def _decide_over_http(self, chat: Chat, call_id: str) -> str:
        route, body = f"/v1/replies/{chat.reply.id}/calls/{call_id}", {"approve": chat.verdict == "approve"}
        async with self._gateway.post(route, json=body, headers=_headers(chat)) as response:
            return "" if response.ok else (await response.json())["error"]["code"]


class _Page:
    """Follows the events of /v1/replies as docs/events.md tells a page to, without the worker's code."""

    def __init__(self) -> None:
        self._text = self._reasoning = self._settled_reasoning = ""
        self._calls: dict[str, Call] = {}

    def apply(self, event: dict) -> Shown | None:
        """What the page holds, once the event is the last."""
        match event.get("type"):
            case "token":
                self._text += event["text"]
            case "reasoning":
                self._reasoning += event["text"]
            case "tool_call":
                call = event["call"]
                self._calls[call["id"]] = Call(call["name"], call["arguments"], None)
                self._settled_reasoning = self._reasoning
            case "tool_result":
                self._calls[event["call_id"]] = self._calls[event["call_id"]]._replace(
                    result=event["content"]
                )
            case "approval_request" | "paused" | "decision":
                pass
            case "reset":
                if event["worker"] is None:
                    self._calls, self._settled_reasoning = {}, ""
                self._text, self._reasoning = "", self._settled_reasoning
            case "generated_text":
                calls = list(self._calls.values())
                return Shown(text=self._text, reasoning=self._reasoning, calls=calls, usage=_usage(event))
            case _:
                return Shown(error=event["error"]["code"])
        return None


async def _failure(response: aiohttp.ClientResponse) -> Shown:
    error = (await response.json())["error"]
    if error["code"] in _REFUSALS:
        raise Refused(error["code"], error["message"])
    return Shown(error=error["code"])


def _usage(body: dict) -> tuple[int, int]:
    return body["usage"]["prompt_tokens"] or 0, body["usage"]["completion_tokens"]


def _messages(chat: Chat) -> list[dict]:
    return [{"role": "user", "content": chat.prompt}]


def _body(chat: Chat) -> dict:
    if chat.model == PLAIN:
        return {"model": PLAIN, "prompt": chat.prompt, "max_tokens": MAX_TOKENS}
    return {"model": THINKING, "messages": _messages(chat), "plugins": TOOLS, "max_tokens": MAX_TOKENS}


def _headers(chat: Chat) -> dict[str, str]:
    return {"Authorization": f"Bearer {key_of(chat.tenant)}"}
