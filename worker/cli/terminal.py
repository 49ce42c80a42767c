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
from typing import Any, assert_never

from rich.console import Console

from worker.client import Reply
from worker.errors import InvalidRequest, QueueFull, ReplyFailed
from worker.launch.local_fleet import FleetAccess, reach_fleet
from worker.launch.process import on_signals
from worker.protocol import items
from worker.protocol.state import ReplyState
from worker.settings import Settings

# A model's text must not be able to drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_STEP_CHARS = 200

_aside = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, style="dim")


async def converse(settings: Settings, first: str | None, *, interactive: bool) -> None:
    """Answer the question `first`, if there is one, and with `interactive` go on to read more."""
    if first is not None and not first.strip():
        raise InvalidRequest("There is no question to answer.")
    async with reach_fleet(settings, say=_aside.print if sys.stderr.isatty() else lambda _: None) as fleet:
        conversation = _Conversation(fleet, settings)
        if interactive:
            await fleet.unless_worker_fails(conversation.run(first))
        elif first is not None:
            await fleet.unless_worker_fails(conversation.ask(first))


class _Conversation:
    """A chat's history, to which each question and its answer are added."""

    def __init__(self, fleet: FleetAccess, settings: Settings) -> None:
        self._fleet = fleet
        self._settings = settings
        self._history: list[dict[str, Any]] = []
        if settings.system:
            self._history.append({"role": "system", "content": settings.system})

    async def run(self, line: str | None) -> None:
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
    state, printer = ReplyState(reply.id), ReplyPrinter()
    async for event in reply:
        for change in state.apply(event):
            printer.show(change)


class ReplyPrinter:
    """Prints one reply as it changes: the answer to stdout, and its reasoning and tool steps to stderr."""

    def __init__(self) -> None:
        self._line_is_open = False

    def show(self, change: items.Change) -> None:
        match change:
            case items.Delta(item=items.TextItem()):
                print(_printable(change.text), end="", flush=True)
                self._line_is_open = not change.text.endswith("\n")
            case items.Delta():
                _aside.print(_printable(change.text), end="")
            case items.ItemDone(item=items.CallItem(call=call)):
                self._note(f"[tool] {call.name} {json.dumps(call.arguments, ensure_ascii=False)}")
            case items.ItemDone(item=items.ResultItem(content=content)):
                self._note(f"[result] {content}")
            case items.Retracted():
                # The blank line that parts two passes is no text to take back.
                if any(isinstance(item, items.TextItem) and item.text.strip() for item in change.items):
                    self._note("[The answer starts again.]")
                elif change.items:
                    _aside.print("\n")  # A blank line parts the abandoned thought from the next.
            case items.Ended():
                self._end_line()
            case items.ItemStarted() | items.ItemDone():
                pass
            case _:
                assert_never(change)

    def _note(self, text: str) -> None:
        self._end_line()
        _aside.print(_printable(" ".join(text.split()))[:_MAX_STEP_CHARS])

    def _end_line(self) -> None:
        if self._line_is_open:
            print(flush=True)
        self._line_is_open = False


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)


async def _read_line(prompt: str) -> str | None:
    """The next line, or `None` at Ctrl-D or Ctrl-C. Nothing can interrupt `input`, so a daemon calls it."""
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
