"""Builds one prompt: escaping, tools, the template and the context limit, in that order."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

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
        """Roughly its characters."""
        return len(self.input) if isinstance(self.input, str) else _size_of(self.input) + self.tools_size

    @cached_property
    def tools_size(self) -> int:
        return len(to_json([self.tools, self.parameters.tool_prompt])) if self.tools else 0

    @property
    def involves_tools(self) -> bool:
        """A model that has seen calls may write more, even when no tool is on offer."""
        return bool(self.tools) or (not isinstance(self.input, str) and tool_format.has_calls(self.input))

    def halved(self) -> "PromptRequest | None":
        """A shorter one, for a server that refused this one as too long. `None` if there is none."""
        if not isinstance(self.input, str) and (turns := fitting.count_turns(self.input)) > 1:
            return replace(self, input=fitting.last_turns(self.input, turns // 2))
        if not isinstance(self.input, str) and (chat := fitting.halve_results(self.input)) != self.input:
            return replace(self, input=chat)
        if self.parameters.on_overflow != "cut":
            return None
        if isinstance(self.input, str):
            shorter = replace(self, input=self.input[len(self.input) // 2 :])
        else:
            longest = max(len(message.content) for message in self.input if message.role != "system")
            shorter = replace(self, input=fitting.keep_ends(self.input, max(longest // 2, 1)))
        return shorter if shorter.size < self.size else None


@dataclass(frozen=True, kw_only=True)
class Prompt:
    inputs: str | list[int] | list[Message]
    tokens: int | None = None
    room: float = math.inf
    """How many tokens can follow it."""
    server_tools: tuple[ToolDefinition, ...] = ()
    """Tools that the backend's server presents to the model itself."""
    grammar: Grammar | None = None
    """Makes the response one tool call."""
    new_reader: Callable[[], ResponseReader] | None = None
    digest: str = ""
    """Equal between prompts that the model reads alike."""

    @property
    def is_counted(self) -> bool:
        """Whether `tokens` is exact. Where a server applies the template, it is a guess."""
        return self.tokens is not None and not any(isinstance(item, Message) for item in self.inputs[:1])


def can_force_call(template: ChatTemplate, capabilities: Capabilities) -> bool:
    return bool(capabilities.options & {"tools", "grammar"}) or _can_lead(template, capabilities)


def _can_lead(template: ChatTemplate, capabilities: Capabilities) -> bool:
    """Where we write the prompt in our tool format, the start of a call makes the model go on with one."""
    return capabilities.input != "messages" and not template.knows_tools


def _size_of(chat: Sequence[Message]) -> int:
    """Even an empty message costs a token."""
    return sum(
        _MAX_TOKEN_CHARS
        + len(message.content)
        + (len(to_json(message.tool_calls)) if message.tool_calls else 0)
        for message in chat
    )


class PromptBuilder:
    """`build` blocks."""

    def __init__(
        self, template: ChatTemplate, question: PromptRequest, capabilities: Capabilities, room: TokenLimits
    ) -> None:
        self._template = template
        self._question = question
        self._capabilities = capabilities
        self._room = room
        self._form = capabilities.input
        self._truncate = question.parameters.truncate
        self._server_knows_tools = "tools" in capabilities.options and self._form == "messages"
        self._template_knows_tools = template.knows_tools and self._form != "messages"
        self._counted: tuple[Sequence[Message], list[int]] = (), []

        self._forced = forced = question.must_call and not self._server_knows_tools
        self._constrained = forced and "grammar" in capabilities.options
        self._lead = f"{tool_format.CALL_START}\n" if forced and _can_lead(template, capabilities) else ""

    @cached_property
    def _tools(self) -> list[ToolDefinition]:
        return [self._template.escaper.tool(tool) for tool in self._question.tools]

    def build(self) -> Prompt:
        input = self._question.input
        prompt = self._raw(input) if isinstance(input, str) else self._chat(input)
        room = math.inf if prompt.tokens is None else self._room.total - prompt.tokens
        digest = hashlib.sha256(to_json([prompt.inputs, prompt.server_tools])).hexdigest()[:16]
        return replace(prompt, room=room, digest=digest)

    def _raw(self, text: str) -> Prompt:
        if self._template.tokenizer is None:
            return Prompt(inputs=text)
        cut = self._question.parameters.on_overflow == "cut"
        keep = min(self._truncate or math.inf, self._room.prompt if cut else math.inf)
        most_characters = min(keep, self._room.prompt + 1) * _MAX_TOKEN_CHARS
        ids = self._template.encode(text[-int(min(len(text), most_characters)) :])
        if min(len(ids), keep) > self._room.prompt:
            raise self._room.overflow("the prompt")
        if len(ids) > keep:
            return self._from_ids(ids[-int(keep) :])
        return Prompt(inputs=ids if self._form == "ids" else self._with_one_bos(text), tokens=len(ids))

    def _chat(self, chat: list[Message]) -> Prompt:
        parameters = self._question.parameters
        if self._template.tokenizer is None:
            prompt = Prompt(inputs=self._written(chat))
        elif self._truncate and self._form != "messages":
            ids = self._ids(fitting.keep_ends(chat, self._truncate * _MAX_TOKEN_CHARS))[-self._truncate :]
            if len(ids) > self._room.prompt:
                raise self._room.overflow("what `truncate` leaves")
            prompt = self._from_ids(ids)
        else:
            answer, cut = parameters.sampling_parameters.max_new_tokens, parameters.on_overflow == "cut"
            fitted = fitting.fit(chat, self._count, self._room, answer=answer, cut=cut)
            ids = self._counted[1] if fitted == self._counted[0] else self._ids(fitted)
            prompt = Prompt(inputs=ids if self._form == "ids" else self._written(fitted), tokens=len(ids))
        return self._with_tools(prompt)

    def _with_tools(self, prompt: Prompt) -> Prompt:
        question = self._question
        if self._server_knows_tools:
            return replace(prompt, server_tools=tuple(self._tools))
        if self._constrained:
            return replace(
                prompt, grammar=tool_format.call_grammar(question.tools), new_reader=BareCallReader
            )
        prefix: Any
        own_markup = self._template.response_template if self._form != "messages" else None
        if question.involves_tools and question.parameters.grammar is None and not self._template_knows_tools:
            markup, prefix = tool_format.RESPONSE_TEMPLATE, self._lead
        elif own_markup and question.parameters.grammar is None:
            markup, prefix = own_markup, prompt.inputs
            if not isinstance(prefix, str):
                prefix = self._template.decode(cast(list[int], prefix))
        else:
            return prompt
        one_call = not question.parameters.parallel_tool_calls
        new_reader = partial(MarkupReader, markup, prefix=prefix, tools=question.tools, one_call=one_call)
        new_reader()  # Its slow import belongs in this thread.
        return replace(prompt, new_reader=new_reader)

    def _prepared(self, chat: Sequence[Message], *, for_ids: bool = False) -> list[Message]:
        """Defused, and with what the model has to know about tools."""
        question, template = self._question, self._template
        notes = [question.parameters.tool_prompt, _MUST_CALL if self._forced else None]
        if question.tools and (text := "\n\n".join(filter(None, notes))):
            chat = tool_format.with_instructions(chat, text)
        prose = template.escaper_for_ids if for_ids else template.escaper
        chat = [template.escaper.message(prose.message(message), content=False) for message in chat]
        if self._server_knows_tools or self._template_knows_tools:
            return chat
        return tool_format.without_tool_roles(chat, self._tools)

    def _written(self, chat: Sequence[Message]) -> str | list[Message]:
        if self._form == "messages":
            return self._prepared(chat)
        if self._form == "ids":
            raise InvalidRequest("This backend takes token ids, and the worker has no tokenizer.")
        return self._with_one_bos(self._text(chat))

    def _text(self, chat: Sequence[Message]) -> str:
        return self._template.text(self._prepared(chat), self._template_tools) + self._lead

    def _count(self, chat: Sequence[Message]) -> float:
        if _size_of(chat) + self._question.tools_size > self._room.prompt * _MAX_TOKEN_CHARS:
            return math.inf
        self._counted = chat, self._ids(chat)
        return len(self._counted[1])

    def _ids(self, chat: Sequence[Message]) -> list[int]:
        """What the model will read, or our best guess where a server applies the template."""
        template = self._template
        if self._form == "ids":
            ids = template.ids(self._prepared(chat, for_ids=True), self._template_tools)
            return ids + template.encode(self._lead, as_prompt=False) if self._lead else ids
        if self._form == "messages":
            return template.encode(template.text(tool_format.without_tool_roles(chat, self._tools)))
        return template.encode(self._text(chat))

    @property
    def _template_tools(self) -> Sequence[ToolDefinition]:
        return self._tools if self._template_knows_tools else ()

    def _from_ids(self, ids: list[int]) -> Prompt:
        return Prompt(inputs=ids if self._form == "ids" else self._template.decode(ids), tokens=len(ids))

    def _with_one_bos(self, text: str) -> str:
        return self._template.with_one_bos(text, server_adds_it=self._capabilities.adds_special_tokens)
