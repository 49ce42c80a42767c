"""A model that follows a script, and a way to run a whole reply against it, without Redis."""

import json
import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic_core import to_json

from worker.backends.base import Backend
from worker.coordinators.memory import MemoryJob
from worker.errors import BackendError, ReplyFailed
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse, StreamDetails, Token
from worker.plugins.loading import open_toolbox
from worker.plugins.sources import Source
from worker.prompting.prompter import Prompter
from worker.prompting.template import ChatTemplate
from worker.protocol import ErrorResponse, Event, GeneratedTextResponse, Message, UncheckedCall, WorkRequest
from worker.reply.monitor import BackendMonitor
from worker.reply.run import ReplyRun, ReplyServices

Output = str | UncheckedCall | Sequence[str | UncheckedCall]
Turn = Output | Callable[[list[Message]], Output]
"""Text, a call, a list of those, or a function that makes one from the chat so far."""


def call(name: str, /, **arguments: object) -> UncheckedCall:
    """A turn in which the model calls a tool."""
    return UncheckedCall(name=name, arguments=json.dumps(arguments))


class ScriptedBackend(Backend):
    """A model that plays a reply's first turn, and the next turn after each round of calls.

    `requests` holds what it was asked.
    """

    def __init__(self, *turns: Turn) -> None:
        self.requests: list[GenerateStreamRequest] = []
        self._turns = turns

    async def ready(self) -> Capabilities:
        return Capabilities(input="messages", options=frozenset({"tools"}), model_id="scripted")

    async def stream(self, request: GenerateStreamRequest) -> AsyncGenerator[GenerateStreamResponse, None]:
        self.requests.append(request)
        chat = _chat_of(request)
        # Read off the chat, so that replies can share a backend, and one that is taken over goes on.
        asked = max((index for index, message in enumerate(chat) if message.role == "user"), default=0)
        number = sum(message.role == "assistant" for message in chat[asked:])
        if number >= len(self._turns):
            raise BackendError(f"The script has no turn {number + 1}. End it with an answer.")
        turn = self._turns[number]
        output = turn(chat) if callable(turn) else turn
        parts = [output] if isinstance(output, str | UncheckedCall) else output

        words = re.findall(r"\s*\S+|\s+", "".join(part for part in parts if isinstance(part, str)))
        for word in words:
            yield GenerateStreamResponse(token=Token(text=word))
        calls = tuple(part for part in parts if isinstance(part, UncheckedCall))
        reason: Literal["tool_calls", "eos_token"] = "tool_calls" if calls else "eos_token"
        details = StreamDetails(generated_tokens=len(words), finish_reason=reason, tool_calls=calls)
        yield GenerateStreamResponse(details=details)


@dataclass(frozen=True)
class Transcript:
    """Everything that happened in a reply that `run_reply` ran."""

    final: GeneratedTextResponse
    events: list[Event]
    prompts: list[list[Message]]
    """The chat that the model was given, at each turn."""

    @property
    def text(self) -> str:
        return self.final.text

    @property
    def results(self) -> list[str]:
        """What the model read after each call."""
        return [step.content for step in self.final.steps if step.role == "tool"]


async def run_reply(
    plugin: object,
    *turns: Turn,
    ask: str | Sequence[Message | Mapping[str, Any]] = "Hello",
    options: Mapping[str, object] | None = None,
    **request: Any,
) -> Transcript:
    """Set a plugin up, answer `ask` with all of its tools and hooks as a worker would, and tear it down.

    `plugin` is a module, a class, a function, or anything that `--tools` takes, and `options` are its
    options. `request` holds other fields of the job, such as `tenant`, `user`, `metadata` and `parameters`.
    Raises `ConfigError` if the plugin does not load, and `ReplyFailed` if the reply ends in an error.
    """
    backend = ScriptedBackend(*turns)
    async with open_toolbox([_source_of(plugin, options or {})]) as toolbox:
        chat = [{"role": "user", "content": ask}] if isinstance(ask, str) else ask
        parameters = {"plugins": list(toolbox.tools), "do_sample": False, **request.pop("parameters", {})}
        job = MemoryJob(
            WorkRequest.model_validate({"id": "test", "input": chat, "parameters": parameters, **request})
        )
        monitor = BackendMonitor(backend, await backend.ready())
        with closing(Prompter(ChatTemplate(None, "chatml"))) as prompter:
            services = ReplyServices(monitor=monitor, prompter=prompter, toolbox=toolbox, hooks=toolbox.hooks)
            await ReplyRun(services, job).run()

    final = job.events[-1]
    if isinstance(final, ErrorResponse):
        raise ReplyFailed(final.error, code=final.code, retryable=final.retryable, field=final.field)
    assert isinstance(final, GeneratedTextResponse)
    return Transcript(final, job.events, [_chat_of(request) for request in backend.requests])


def _source_of(plugin: object, options: Mapping[str, object]) -> Source:
    written = {
        name: str(value) if isinstance(value, str | Path) else to_json(value).decode()
        for name, value in options.items()
    }
    if isinstance(plugin, str | Path):
        return replace(Source.parse(str(plugin)), options=written)
    name = getattr(plugin, "__name__", "plugin").rpartition(".")[2]
    return Source(name=name, kind="python", target=name, options=written, imported=plugin)


def _chat_of(request: GenerateStreamRequest) -> list[Message]:
    if isinstance(request.inputs, str):
        return [Message(role="user", content=request.inputs)]
    return [message for message in request.inputs if isinstance(message, Message)]
