"""What the prompt builder is asked for, and what it makes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pydantic_core import to_json

from worker.prompting import fitting
from worker.prompting.counting import MAX_TOKEN_CHARS
from worker.prompting.formats import tools as tool_format
from worker.prompting.formats.responses import ResponseReader
from worker.protocol import Grammar, ImagePart, Message, ToolDefinition, WorkParameters


@dataclass(frozen=True, kw_only=True)
class PromptRequest:
    """What one pass of the model is to answer."""

    input: str | list[Message]
    parameters: WorkParameters
    tools: Sequence[ToolDefinition] = ()
    must_call: bool = False
    thought: str | None = None
    """What the model wrote in this pass before its constraint came into force. See `Prompt.gate`."""

    @property
    def size(self) -> int:
        """About how many characters the prompt will have."""
        if isinstance(self.input, str):
            return len(self.input)
        return size_of(self.input) + self.tools_size + len(self.thought or "")

    @cached_property
    def tools_size(self) -> int:
        """About how many characters the tools and the template's arguments add."""
        return len(to_json([self.tools, self.parameters.tool_prompt, self.parameters.chat_template_kwargs]))

    @property
    def involves_tools(self) -> bool:
        """Whether the model may write a call. One that has seen calls may, even with no tool on offer."""
        return bool(self.tools) or (not isinstance(self.input, str) and tool_format.has_calls(self.input))

    def halved(self) -> "PromptRequest | None":
        """A shorter request, for a server that refused this one as too long. `None` if there is none."""
        input, cut = self.input, self.parameters.on_overflow == "cut"
        if isinstance(input, str):
            return replace(self, input=input[len(input) // 2 :]) if cut and len(input) > 1 else None
        if self.parameters.keep_all_turns:
            return None
        chat = fitting.last_turns(input, max(fitting.count_turns(input) // 2, 1))
        if chat == input:
            chat = fitting.halve_results(input)
        if chat == input and cut:
            longest = max((len(message.content) for message in input if message.role != "system"), default=0)
            chat = fitting.keep_ends(input, max(longest // 2, 1))
        return None if chat == input else replace(self, input=chat)


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """What a backend is given for one pass, and how to read what it writes."""

    inputs: str | list[int] | list[Message]
    images: tuple[ImagePart, ...] = ()
    """See `GenerateStreamRequest.images`."""
    tokens: int | None = None
    max_new_tokens: float = math.inf
    """How many tokens can follow the prompt."""
    server_tools: tuple[ToolDefinition, ...] = ()
    """Tools that the backend's server presents to the model itself."""
    grammar: Grammar | None = None
    """What the response has to match: the caller's grammar, or that of a call."""
    new_reader: Callable[[], ResponseReader] | None = None
    gate: Literal["thought", "thought_or_call"] | None = None
    """What the model may write before it is constrained. Once it begins anything else, the pass needs a
    second prompt, from a request with its `thought`."""
    markers: tuple[str, ...] = ()
    """The markup that the reader has to be given, even where it is special tokens."""
    markup: str = ""
    """Names how the response is read. Empty where the first release reads it alike."""
    has_escapes: bool = False
    """Some marker in it was broken, and the model may copy it so."""
    is_prompted: bool = False
    """Any tools are in the worker's own format, as neither the server nor the model has one."""
    dropped_options: tuple[str, ...] = ()
    dropped_messages: int = 0
    """How many of the chat's oldest messages were left out, to make it fit."""
    estimated_tokens: int = 0
    """A guess, for where `tokens` is missing or leaves out what only a server can count."""
    digest: str = ""
    """Equal between prompts that the model reads alike."""

    @property
    def is_counted(self) -> bool:
        """Whether `tokens` is exact. Where a server applies the template or reads images, it is a guess."""
        if self.images and isinstance(self.inputs, str):
            return False
        return self.tokens is not None and not any(isinstance(item, Message) for item in self.inputs[:1])


def size_of(chat: Sequence[Message]) -> int:
    """About how many characters the chat has. Even an empty message costs a token."""
    calls = [call for message in chat for call in message.tool_calls]
    thoughts = sum(len(message.reasoning) for message in chat if message.tool_calls)
    return sum(MAX_TOKEN_CHARS + len(message.content) for message in chat) + len(to_json(calls)) + thoughts
