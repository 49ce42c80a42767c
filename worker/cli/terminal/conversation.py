"""A chat's history, and the commands that change it."""

import asyncio
import os
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from worker.cli.terminal.editor import Editor
from worker.cli.terminal.printing import say
from worker.cli.terminal.turn import Turn
from worker.errors import InvalidRequest, QueueFull, ReplyFailed, ReplyNotFound, did_you_mean
from worker.launch.local_fleet import FleetAccess, reach_fleet
from worker.protocol.images import ImageChecker
from worker.protocol.messages import MAX_PART_BYTES, ImagePart, Message
from worker.settings import Settings

_COMMAND = re.compile(r"(/[a-z]+)(?: +(.*))?", re.IGNORECASE)
_COMMANDS = ("/help", "/new", "/model", "/image", "/quit")
_HELP = """\
/new           Start a new chat
/model [NAME]  List the models, or go on with another
/image FILE    Attach an image to your next message
/quit          Leave, as Ctrl-D does
Enter sends, and Alt-Enter adds a line. Up recalls a message. Ctrl-C stops an answer.
To send a line that looks like a command, begin it with a space."""


async def converse(
    settings: Settings, first: str | None, secrets: dict[str, str], *, interactive: bool
) -> None:
    """Answer the question `first`, if there is one, and with `interactive` go on to read more.

    Every request carries `secrets`, for its tools.
    """
    if first is not None and not first.strip():
        raise InvalidRequest("There is no question to answer.")
    async with reach_fleet(settings, say=say if sys.stderr.isatty() else lambda _: None) as fleet:
        can_ask = interactive or (sys.stdin.isatty() and sys.stderr.isatty())
        conversation = _Conversation(fleet, settings, secrets, Editor(_COMMANDS) if can_ask else None)
        if interactive:
            await fleet.unless_worker_fails(conversation.run(first))
        elif first is not None:
            await fleet.unless_worker_fails(conversation.ask(first))


class _Conversation:
    """A chat's history, to which each question and its answer are added."""

    def __init__(
        self, fleet: FleetAccess, settings: Settings, secrets: dict[str, str], editor: Editor | None
    ) -> None:
        self._fleet, self._settings, self._editor = fleet, settings, editor
        self._secrets = secrets
        self._model = fleet.model
        self._history: list[Message | dict[str, Any]] = []
        self._images: list[ImagePart] = []
        """Those that go with the next question."""
        self._start_anew()

    async def run(self, first: str | None) -> None:
        assert self._editor is not None
        say(f"Chatting with {self._model}. /help lists the commands, and Ctrl-D leaves.\n")
        if first is not None:
            say(f"> {first}", "none")
        line = await self._editor.read_message() if first is None else first
        while line is not None and line.rstrip() not in ("/quit", "/exit"):
            if line.strip():
                await self._handle(line)
                say("")
            line = await self._editor.read_message()

    async def ask(self, text: str, *, stoppable: bool = False) -> None:
        images, self._images = self._images, []
        chat = [*self._history, Message(role="user", content=text).with_parts([*images, text])]
        reply = await self._fleet.client.submit(
            chat,
            model=self._model,
            temperature=self._settings.temperature,
            max_new_tokens=self._settings.max_tokens,
            plugins=list(self._fleet.tools),
            tool_choice=self._settings.tool_choice,
            secrets=self._secrets,
            pause_for=("approval_request", "input_request") if self._editor else (),
        )
        await Turn(self._fleet.client, reply, self._editor).run(stoppable=stoppable)
        self._history = [*chat, *(await reply.result()).messages]

    async def _handle(self, line: str) -> None:
        command = _COMMAND.fullmatch(line.rstrip())
        try:
            if command is None:
                await self.ask(line, stoppable=True)
            else:
                await self._obey(command[1].lower(), command[2] or "")
        except (ReplyFailed, ReplyNotFound, InvalidRequest, QueueFull) as error:
            say(str(error), "red")

    async def _obey(self, command: str, argument: str) -> None:
        match command:
            case "/help":
                say(_HELP)
            case "/new":
                self._start_anew()
                say("This is a new chat.")
            case "/model":
                await self._choose_model(argument)
            case "/image":
                self._images.append(await asyncio.to_thread(_read_image, argument))
                say("The image goes with your next message.")
            case _:
                advice = did_you_mean(command, _COMMANDS) or ". /help lists them."
                raise InvalidRequest(f"There is no command {command}{advice}")

    def _start_anew(self) -> None:
        system = self._settings.system
        self._history = [{"role": "system", "content": system}] if system else []
        self._images = []

    async def _choose_model(self, name: str) -> None:
        served = sorted(await self._fleet.client.models())
        if name and name not in served:
            raise InvalidRequest(f"No worker serves {name}. Served now: {', '.join(served) or 'nothing'}.")
        self._model = name or self._model
        others = [model for model in served if model != self._model]
        say(f"Chatting with {self._model}." + (f" Also served: {', '.join(others)}." if others else ""))


def _read_image(typed: str) -> ImagePart:
    """The image at a path, as it is typed, or as a terminal quotes it when a file is dropped on it."""
    if not typed:
        raise InvalidRequest("Name a file, as in /image photo.jpg")
    names = [typed]
    with suppress(ValueError):
        names.append(" ".join(shlex.split(typed)))
    paths = [Path(os.path.expanduser(name)) for name in names]
    path = next(filter(os.path.isfile, paths), None)
    if path is None:
        raise InvalidRequest(f"There is no file {paths[-1]}.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PART_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_PART_BYTES:
        raise InvalidRequest(f"{path.name} is larger than {MAX_PART_BYTES // 2**20} MiB.")
    return ImageChecker().check(data, field=path.name)
