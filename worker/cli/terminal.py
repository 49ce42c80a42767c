"""A chat on the terminal. Answers go to stdout, and everything else to stderr."""

import asyncio
import json
import re
import signal
import sys
import threading
from collections.abc import Awaitable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from rich.console import Console

from worker.client import Reply
from worker.errors import InvalidRequest, QueueFull, ReplyFailed
from worker.launch.local_fleet import FleetAccess, reach_fleet
from worker.launch.process import on_signals
from worker.protocol import (
    Event,
    ReasoningResponse,
    ResetResponse,
    TokenResponse,
    ToolCallResponse,
    ToolResultResponse,
)
from worker.settings import Settings

# A model's text must not be able to drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_STEP_CHARS = 200

_aside = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, style="dim")


async def converse(settings: Settings, first: str | None, *, interactive: bool) -> None:
    if first is not None and not first.strip():
        raise InvalidRequest("There is no question to answer.")
    async with reach_fleet(settings, say=_aside.print if sys.stderr.isatty() else lambda _: None) as fleet:
        conversation = _Conversation(fleet, settings)
        if interactive:
            await fleet.unless_worker_fails(conversation.hold(first))
        elif first is not None:
            await fleet.unless_worker_fails(conversation.ask(first))


class _Conversation:
    def __init__(self, fleet: FleetAccess, settings: Settings) -> None:
        self._fleet = fleet
        self._settings = settings
        self._history: list[dict[str, Any]] = []
        if settings.system:
            self._history.append({"role": "system", "content": settings.system})

    async def hold(self, line: str | None) -> None:
        _aside.print(f"Chatting with {self._fleet.model}. Ctrl-C stops an answer, and Ctrl-D leaves.")
        if line is not None:
            print(f"> {line}")
        while line is not None or (line := await _read_line("\n> ")) is not None:
            if line.strip():
                try:
                    await self.ask(line, stoppable=True)
                except (ReplyFailed, InvalidRequest, QueueFull) as error:
                    _aside.print(str(error), style="red")
            line = None
        print()

    async def ask(self, text: str, *, stoppable: bool = False) -> None:
        client, chat = self._fleet.client, [*self._history, {"role": "user", "content": text}]
        reply = await client.submit(
            chat,
            model=self._fleet.model,
            temperature=self._settings.temperature,
            max_new_tokens=self._settings.max_tokens,
            plugins=list(self._fleet.tools),
            tool_choice=self._settings.tool_choice,
        )
        stops: list[Awaitable[None]] = []
        try:
            if stoppable:
                with on_signals(
                    lambda: stops.append(asyncio.create_task(client.cancel(reply.id))), signal.SIGINT
                ):
                    await _print_reply(reply)
            else:
                await _print_reply(reply)
        except (asyncio.CancelledError, BrokenPipeError):
            await client.cancel(reply.id)
            raise
        finally:
            await asyncio.gather(*stops)
        self._history = chat + (await reply.result()).messages


async def _print_reply(reply: Reply) -> None:
    line_is_open = False
    async for event in reply:
        if isinstance(event, TokenResponse) and event.text:
            print(_printable(event.text), end="", flush=True)
            line_is_open = not event.text.endswith("\n")
        elif isinstance(event, ReasoningResponse):
            _aside.print(_printable(event.text), end="")
        elif (note := _note_on(event)) is not None:
            print(end="\n" * line_is_open, flush=True)
            _aside.print(_printable(" ".join(note.split()))[:_MAX_STEP_CHARS])
            line_is_open = False
    print(end="\n" * line_is_open, flush=True)


def _note_on(event: Event) -> str | None:
    match event:
        case ToolCallResponse(call=call):
            return f"[tool] {call.name} {json.dumps(call.arguments, ensure_ascii=False)}"
        case ToolResultResponse():
            return f"[result] {event.content}"
        case ResetResponse():
            return "[The answer starts again.]"
    return None


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)


async def _read_line(prompt: str) -> str | None:
    """`None` at Ctrl-D or Ctrl-C. The thread is a daemon, since nothing can interrupt `input`."""
    line: Future[str | None] = Future()

    def settle(text: str | None) -> None:
        with suppress(InvalidStateError):
            line.set_result(text)

    def read() -> None:
        try:
            settle(input(prompt))
        except (EOFError, UnicodeDecodeError):
            settle(None)

    threading.Thread(target=read, daemon=True).start()
    with on_signals(lambda: settle(None), signal.SIGINT):
        return await asyncio.wrap_future(line)
