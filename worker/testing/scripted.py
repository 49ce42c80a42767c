"""A model that follows a script, and a way to run a whole reply against it, without Redis."""

import json
import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import JsonValue
from pydantic_core import to_json

from worker.backends.base import Backend
from worker.coordinators.memory import MemoryJob
from worker.errors import BackendError, ReplyFailed
from worker.interface import Capabilities, GenerateStreamRequest, GenerateStreamResponse, StreamDetails, Token
from worker.plugins.loading import open_toolbox
from worker.plugins.sources import Source, with_options
from worker.plugins.toolbox import LoadedToolbox
from worker.prompting.prompter import Prompter
from worker.prompting.template import ChatTemplate
from worker.protocol import (
    ErrorResponse,
    Event,
    GeneratedTextResponse,
    JsonObject,
    Message,
    UncheckedCall,
    WorkRequest,
)
from worker.protocol.options import MAX_PLUGINS
from worker.reply.monitor import BackendMonitor
from worker.reply.run import ReplyServices
from worker.testing.scripted_job import Mishaps, ScriptedJob

Output = str | UncheckedCall | Sequence[str | UncheckedCall]
Turn = Output | Callable[[list[Message]], Output]
"""Text, a call, a list of those, or a function that makes one from the chat so far."""
Decision = Callable[[MemoryJob, str], None]
"""What the user does about one request: the result of `approve`, `deny` or `answer`."""


def call(name: str, /, **arguments: object) -> UncheckedCall:
    """A turn in which the model calls a tool."""
    return UncheckedCall(name=name, arguments=json.dumps(arguments))


def approve(arguments: JsonObject | None = None) -> Decision:
    """The user approves a call, with other arguments if any are given."""
    return lambda job, call_id: job.approve(call_id, arguments)


def deny(reason: str = "") -> Decision:
    """The user denies a call, or declines to answer its question."""
    return lambda job, call_id: job.deny(call_id, reason)


def answer(value: JsonValue) -> Decision:
    """The user answers a tool's question."""
    return lambda job, call_id: job.answer(call_id, value)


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
    decisions: Sequence[Decision] = (),
    cancel_after: str | None = None,
    takeover_before: str | None = None,
    **request: Any,
) -> Transcript:
    """Set plugins up, answer `ask` with all of their tools and hooks as a worker would, and tear them down.

    `plugin` is a module, a class, a function, or anything that `--tools` takes, and `options` are its
    options. For a list of plugins, or one server of an `mcpServers` file, write `PLUGIN.OPTION`. `request`
    holds other fields of the job, such as `user`, `metadata`, `secrets` and `parameters`.

    `decisions` settle the reply's requests to the user, in order. `cancel_after` and `takeover_before` are
    types of events. The user cancels after the first such event; or the worker dies just before it stores
    that event, and another goes on with plugins that are set up anew.

    Raises `ConfigError` if a plugin does not load, `ReplyFailed` if the reply ends in an error, and
    `AssertionError` if a part of the script is missing or was never reached.
    """
    backend, sources = ScriptedBackend(*turns), _sources_of(plugin, options or {})
    mishaps, undecided = Mishaps(cancel_after, takeover_before), list(decisions)
    monitor = BackendMonitor(backend, await backend.ready())
    job: ScriptedJob | None = None
    with closing(Prompter(ChatTemplate(None, "chatml"))) as prompter:
        while job is None or job.has_died:
            async with open_toolbox(sources) as toolbox:
                services = ReplyServices(
                    monitor=monitor, prompter=prompter, toolbox=toolbox, hooks=toolbox.hooks
                )
                job = ScriptedJob(job or MemoryJob(_request_of(ask, request, toolbox)), mishaps)
                await job.run(services)
                while job.is_paused and not job.has_died:
                    _decide(job, undecided)
                    job = ScriptedJob(job, mishaps)
                    await job.run(services)

    final = job.events[-1]
    if isinstance(final, ErrorResponse):
        raise ReplyFailed(final.error, code=final.code, retryable=final.retryable, field=final.field)
    if undecided:
        raise AssertionError(f"The reply did not ask for {len(undecided)} of the script's decisions.")
    if unreached := mishaps.cancel_after or mishaps.takeover_before:
        raise AssertionError(f"The reply had no {unreached} event at which to stop.")
    assert isinstance(final, GeneratedTextResponse)
    return Transcript(final, job.events, [_chat_of(request) for request in backend.requests])


def _request_of(ask: object, fields: Mapping[str, Any], toolbox: LoadedToolbox) -> WorkRequest:
    chat = [{"role": "user", "content": ask}] if isinstance(ask, str) else ask
    names = list(toolbox.tools)
    if len(names) > MAX_PLUGINS:
        names = [name for name, tools in toolbox.names_by_plugin().items() if tools]
    parameters = {"plugins": names, "do_sample": False, **fields.get("parameters", {})}
    return WorkRequest.model_validate({"id": "test", "input": chat, **fields, "parameters": parameters})


def _decide(job: MemoryJob, undecided: list[Decision]) -> None:
    """Settle the first pending request. If there are more, the reply pauses again."""
    asked = job.pending[0]
    if not undecided:
        raise AssertionError(f"The reply waits for the user, and `decisions` has none left for {asked}.")
    undecided.pop(0)(job, asked.call_id)


def _sources_of(plugin: object, options: Mapping[str, object]) -> list[Source]:
    written = {
        name: str(value) if isinstance(value, str | Path) else to_json(value).decode()
        for name, value in options.items()
    }
    if isinstance(plugin, list | tuple):
        return with_options(map(_source_of, plugin), written)
    source = _source_of(plugin)
    if not (servers := {each.name for each in source.expand() if each.group}):
        return [replace(source, options=written)]
    named = {
        key if key.partition(".")[0] in {*servers, source.name} else f"{source.name}.{key}": value
        for key, value in written.items()
    }
    return with_options([source], named)


def _source_of(plugin: object) -> Source:
    if isinstance(plugin, str | Path):
        return Source.parse(str(plugin))
    name = getattr(plugin, "__name__", "plugin").rpartition(".")[2]
    return Source(name=name, kind="python", target=name, imported=plugin)


def _chat_of(request: GenerateStreamRequest) -> list[Message]:
    if isinstance(request.inputs, str):
        return [Message(role="user", content=request.inputs)]
    return [message for message in request.inputs if isinstance(message, Message)]
