"""Builds one prompt: escaping, tools, the template and the context limit, in that order."""

import enum
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

from pydantic_core import to_json

from worker.errors import InvalidRequest
from worker.interface import Capabilities
from worker.prompting import fitting
from worker.prompting.fitting import TokenLimits
from worker.prompting.formats import tools as tool_format
from worker.prompting.formats.responses import BareCallReader, MarkupReader, ResponseReader
from worker.prompting.template import ChatTemplate
from worker.protocol import Grammar, Message, ToolDefinition, WorkParameters

# No text averages this many characters a token, so anything longer need not be tokenized to be refused.
_MAX_TOKEN_CHARS = 64
_BYTES_PER_TOKEN = 4
_MUST_CALL = "Use a tool now."


@dataclass(frozen=True, kw_only=True)
class PromptRequest:
    """What one pass of the model is to answer."""

    input: str | list[Message]
    parameters: WorkParameters
    tools: Sequence[ToolDefinition] = ()
    must_call: bool = False

    @property
    def size(self) -> int:
        """About how many characters the prompt will have."""
        return len(self.input) if isinstance(self.input, str) else _size_of(self.input) + self.tools_size

    @cached_property
    def tools_size(self) -> int:
        return len(to_json([self.tools, self.parameters.tool_prompt])) if self.tools else 0

    @property
    def involves_tools(self) -> bool:
        """Whether the model may write a call. One that has seen calls may, even with no tool on offer."""
        return bool(self.tools) or (not isinstance(self.input, str) and tool_format.has_calls(self.input))

    def halved(self) -> "PromptRequest | None":
        """A shorter request, for a server that refused this one as too long. `None` if there is none."""
        input, cut = self.input, self.parameters.on_overflow == "cut"
        if isinstance(input, str):
            return replace(self, input=input[len(input) // 2 :]) if cut and len(input) > 1 else None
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
    tokens: int | None = None
    room: float = math.inf
    """How many tokens can follow the prompt."""
    server_tools: tuple[ToolDefinition, ...] = ()
    """Tools that the backend's server presents to the model itself."""
    grammar: Grammar | None = None
    """Makes the response one tool call."""
    new_reader: Callable[[], ResponseReader] | None = None
    dropped_messages: int = 0
    """How many of the chat's oldest messages were left out, to make it fit."""
    estimated_tokens: int = 0
    """A guess from its length, for where there is no tokenizer."""
    digest: str = ""
    """Equal between prompts that the model reads alike."""

    @property
    def is_counted(self) -> bool:
        """Whether `tokens` is exact. Where a server applies the template, it is a guess."""
        return self.tokens is not None and not any(isinstance(item, Message) for item in self.inputs[:1])


class ToolStrategy(enum.Enum):
    """Who tells the model about its tools, and so whose syntax its calls are in."""

    SERVER = enum.auto()
    TEMPLATE = enum.auto()
    PROMPTED = enum.auto()
    """The worker, in the system prompt."""

    @classmethod
    def choose(cls, template: ChatTemplate, capabilities: Capabilities) -> "ToolStrategy":
        if capabilities.input == "messages":
            return cls.SERVER if "tools" in capabilities.options else cls.PROMPTED
        return cls.TEMPLATE if template.knows_tools else cls.PROMPTED


def can_force_call(template: ChatTemplate, capabilities: Capabilities) -> bool:
    return bool(capabilities.options & {"tools", "grammar"} or _call_opening(template, capabilities))


def _call_opening(template: ChatTemplate, capabilities: Capabilities) -> str:
    """The start of a call, if ending the prompt with it makes the model go on with one."""
    return "" if capabilities.input == "messages" or template.knows_tools else f"{tool_format.CALL_START}\n"


def _size_of(chat: Sequence[Message]) -> int:
    """About how many characters the chat has. Even an empty message costs a token."""
    calls = [call for message in chat for call in message.tool_calls]
    return sum(_MAX_TOKEN_CHARS + len(message.content) for message in chat) + len(to_json(calls))


class PromptBuilder:
    """Turns a request into a prompt that fits the model's context.

    Tokenizing blocks, so make the builder and call `build` in a thread.
    """

    def __init__(
        self, template: ChatTemplate, request: PromptRequest, capabilities: Capabilities, limits: TokenLimits
    ) -> None:
        self._template = template
        self._request = request
        self._capabilities = capabilities
        self._limits = limits
        self._form = capabilities.input
        self._strategy = ToolStrategy.choose(template, capabilities)
        self._tools = [template.escaper.tool(tool) for tool in request.tools]
        self._template_tools = self._tools if self._strategy is ToolStrategy.TEMPLATE else []
        self._opening = _call_opening(template, capabilities) if request.must_call else ""

    def build(self) -> Prompt:
        """Raises `InvalidRequest`, or its subclass `ContextOverflow`."""
        input = self._request.input
        prompt = self._raw(input) if isinstance(input, str) else self._with_tools(self._chat(input))
        room = math.inf if prompt.tokens is None else self._limits.total - prompt.tokens
        written = to_json([prompt.inputs, prompt.server_tools])
        digest, estimate = hashlib.sha256(written).hexdigest()[:16], len(written) // _BYTES_PER_TOKEN
        return replace(prompt, room=room, digest=digest, estimated_tokens=estimate)

    def _raw(self, text: str) -> Prompt:
        if self._template.tokenizer is None:
            return Prompt(inputs=text)
        parameters, limit = self._request.parameters, self._limits.prompt
        keep = min(parameters.truncate or math.inf, limit if parameters.on_overflow == "cut" else math.inf)
        most_characters = min(keep, limit + 1) * _MAX_TOKEN_CHARS
        ids = self._template.encode(text[-int(min(len(text), most_characters)) :])
        if min(len(ids), keep) > limit:
            raise self._limits.overflow("the prompt")
        if len(ids) > keep:
            return self._from_ids(ids[-int(keep) :])
        return Prompt(inputs=ids if self._form == "ids" else self._with_one_bos(text), tokens=len(ids))

    def _chat(self, chat: list[Message]) -> Prompt:
        parameters = self._request.parameters
        if self._template.tokenizer is None:
            return Prompt(inputs=self._written(chat))
        if parameters.truncate and self._form != "messages":
            ends = fitting.keep_ends(chat, parameters.truncate * _MAX_TOKEN_CHARS)
            ids = self._ids(ends)[-parameters.truncate :]
            if len(ids) > self._limits.prompt:
                raise self._limits.overflow("what `truncate` leaves")
            return self._from_ids(ids)
        answer, cut = parameters.sampling_parameters.max_new_tokens, parameters.on_overflow == "cut"
        chat, ids = fitting.fit(chat, self._ids_unless_huge, self._limits, answer=answer, cut=cut)
        return Prompt(inputs=ids if self._form == "ids" else self._written(chat), tokens=len(ids))

    def _with_tools(self, prompt: Prompt) -> Prompt:
        """The prompt with what presents the tools, and what reads the model's calls."""
        request = self._request
        if self._strategy is ToolStrategy.SERVER:
            return replace(prompt, server_tools=tuple(self._tools))
        if request.must_call and "grammar" in self._capabilities.options:
            return replace(prompt, grammar=tool_format.call_grammar(request.tools), new_reader=BareCallReader)
        if request.parameters.grammar is not None:
            return prompt
        if self._strategy is ToolStrategy.PROMPTED and request.involves_tools:
            markup, prefix = tool_format.RESPONSE_TEMPLATE, self._opening
        elif self._template.response_template and self._form != "messages":
            markup, inputs = self._template.response_template, prompt.inputs
            prefix = inputs if isinstance(inputs, str) else self._template.decode(cast(list[int], inputs))
        else:
            return prompt
        one_call = not request.parameters.parallel_tool_calls
        new_reader = partial(MarkupReader, markup, prefix=prefix, tools=request.tools, one_call=one_call)
        new_reader()  # The first reader imports transformers' parser, which is too slow for the event loop.
        return replace(prompt, new_reader=new_reader)

    def _prepared(self, chat: Sequence[Message], *, for_ids: bool = False) -> list[Message]:
        """The chat with its markers escaped, and with what the model has to know about tools."""
        request, template = self._request, self._template
        must_be_told = request.must_call and self._strategy is not ToolStrategy.SERVER
        notes = [request.parameters.tool_prompt, _MUST_CALL if must_be_told else None]
        if request.tools and any(notes):
            chat = tool_format.with_instructions(chat, "\n\n".join(filter(None, notes)))
        prose = template.escaper_for_ids if for_ids else template.escaper
        chat = [template.escaper.message(message, prose) for message in chat]
        if self._strategy is ToolStrategy.PROMPTED:
            return tool_format.without_tool_roles(chat, self._tools)
        return chat

    def _written(self, chat: Sequence[Message]) -> str | list[Message]:
        if self._form == "messages":
            return self._prepared(chat)
        if self._form == "ids":
            raise InvalidRequest("This backend takes token ids, and the worker has no tokenizer.")
        return self._with_one_bos(self._text(chat))

    def _text(self, chat: Sequence[Message]) -> str:
        return self._template.text(self._prepared(chat), self._template_tools) + self._opening

    def _ids_unless_huge(self, chat: Sequence[Message]) -> list[int] | None:
        is_huge = _size_of(chat) + self._request.tools_size > self._limits.prompt * _MAX_TOKEN_CHARS
        return None if is_huge else self._ids(chat)

    def _ids(self, chat: Sequence[Message]) -> list[int]:
        """What the model will read, or our best guess where a server applies the template."""
        template = self._template
        if self._form == "ids":
            ids = template.ids(self._prepared(chat, for_ids=True), self._template_tools)
            return ids + template.encode(self._opening, as_prompt=False)
        if self._form == "messages":
            return template.encode(template.text(tool_format.without_tool_roles(chat, self._tools)))
        return template.encode(self._text(chat))

    def _from_ids(self, ids: list[int]) -> Prompt:
        return Prompt(inputs=ids if self._form == "ids" else self._template.decode(ids), tokens=len(ids))

    def _with_one_bos(self, text: str) -> str:
        return self._template.with_one_bos(text, server_adds_it=self._capabilities.adds_special_tokens)
