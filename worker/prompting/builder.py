"""Builds one prompt: escaping, tools, the template and the context limit, in that order."""

import enum
import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, cast

from pydantic_core import to_json

from worker.errors import InvalidRequest, UnsupportedOption
from worker.interface import IMAGE_MARK, IMAGE_TOKENS_GUESS, Capabilities
from worker.prompting import fitting, media
from worker.prompting.cancellation import checkpoint
from worker.prompting.counting import MAX_TOKEN_CHARS, TokenCounter
from worker.prompting.escaping import has_escapes
from worker.prompting.fitting import TokenLimits
from worker.prompting.formats import tools as tool_format
from worker.prompting.formats.calls import CallSyntax, JsonCalls
from worker.prompting.formats.known import HERMES
from worker.prompting.formats.responses import ResponseFormat, ResponseReader
from worker.prompting.prompt import Prompt, PromptRequest, size_of
from worker.prompting.template import ChatTemplate
from worker.prompting.token_ids import DecodedPrompt
from worker.protocol import ImagePart, Message, media_of

_BYTES_PER_TOKEN = 4
_MAX_OPENING_TOKENS = 32
_TURN_MARKUP_CHARS = 32
_MUST_CALL = "Use a tool now."
_new_bare_call_reader = partial(ResponseReader, ResponseFormat(calls=HERMES), opening=HERMES.lead)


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
        return cls.TEMPLATE if template.format.calls else cls.PROMPTED


def can_force_call(template: ChatTemplate, capabilities: Capabilities) -> bool:
    can_lead = capabilities.input != "messages" and (template.format.calls or HERMES).lead
    return bool(capabilities.options & {"tools", "grammar"} or can_lead)


class PromptBuilder:
    """Turns a request into a prompt that fits the model's context. It is the `Measure` of its own fitting.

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
        self._counter = TokenCounter(template)
        self._strategy = ToolStrategy.choose(template, capabilities)
        self._escaper = template.escaper_for_ids if self._form == "ids" else template.escaper
        self._tools = [self._escaper.tool(tool) for tool in request.tools]
        self._own_messages = set() if isinstance(request.input, str) else set(map(id, request.input))
        self._escaped: dict[int, Message] = {}
        """Fitting prepares a message many times, and escapes it once."""
        self._image_texts: dict[str, str] = {}
        """By the image's data."""
        self._rendered: tuple[Sequence[Message], str] = ((), "")
        """The chat that was rendered last, and its text. Fitting estimates, counts and then writes it."""
        is_shown = self._strategy is ToolStrategy.TEMPLATE and self._tools and template.shows(self._tools)
        self._template_tools = self._tools if is_shown else []
        is_ours = self._form != "messages" and not isinstance(request.input, str)
        arguments, self._dropped_options = template.arguments.of(request.parameters) if is_ours else ({}, [])
        self._arguments = self._escaper.data(arguments)

    def build(self) -> Prompt:
        """The prompt for this pass. Raises `InvalidRequest`, or its subclass `ContextOverflow`."""
        input = self._request.input
        prompt = self._raw(input) if isinstance(input, str) else self._chat(input)
        written = to_json([prompt.inputs, prompt.server_tools, *prompt.images])
        prompt = replace(
            prompt,
            max_new_tokens=math.inf if prompt.tokens is None else self._limits.total - prompt.tokens,
            grammar=self._request.parameters.grammar,
            digest=hashlib.sha256(written).hexdigest()[:16],
            estimated_tokens=self._estimated_tokens(prompt, len(written)),
            has_escapes=any(has_escapes(it.content) for it in self._escaped.values()),
            is_prompted=self._strategy is ToolStrategy.PROMPTED,
            dropped_options=tuple(self._dropped_options),
        )
        is_read_here = self._strategy is not ToolStrategy.SERVER and not isinstance(input, str)
        return self._with_reader(prompt) if is_read_here else prompt

    def characters(self, chat: Sequence[Message]) -> int:
        return size_of(chat) - MAX_TOKEN_CHARS * len(chat) + self._request.tools_size

    def ids(self, chat: Sequence[Message]) -> list[int]:
        """What the model will read, or our best guess where a server applies the template."""
        if not self._counted_images(chat):
            return self._template.encode_chat(media.without_marks(self._text(chat)))
        text, images = media.placed(self._text(chat), media.images_of(chat))
        return self._template.encode_chat(media.filled(text, IMAGE_MARK, map(self._image_text, images)))

    def estimate(self, chat: Sequence[Message], limit: float) -> float:
        characters = self.characters(chat)
        size = characters + MAX_TOKEN_CHARS * len(chat)
        if size > limit * MAX_TOKEN_CHARS or characters > self._limits.characters:
            return math.inf
        # The texts alone may show that a chat is too long, and then it need not be escaped and rendered.
        if size > limit * 8 and self._counter.count((it.content for it in reversed(chat)), limit) > limit:
            return math.inf
        # From the newest back, so that images which cannot fit are never looked at.
        of_images = self._counter.count(map(self._image_text, reversed(self._counted_images(chat))), limit)
        return of_images + self._counter.count_chat(media.without_marks(self._text(chat)), limit)

    def may_fit(self, chat: Sequence[Message], limit: float) -> bool:
        size = self.characters(chat) + _TURN_MARKUP_CHARS * len(chat)
        if size <= 2 * limit and not self._counted_images(chat):
            return True  # Counting so short a chat exactly costs little.
        generous = limit * 1.05 + 2 * len(self._template.boundaries) * min(len(chat), limit / 64)
        return self.estimate(chat, generous) <= generous

    def _raw(self, text: str) -> Prompt:
        if self._template.tokenizer is None:
            return Prompt(inputs=text)
        parameters, limit = self._request.parameters, self._limits.prompt
        keep = min(parameters.truncate or math.inf, limit if parameters.on_overflow == "cut" else math.inf)
        if isinstance(text, DecodedPrompt):
            return self._given_ids(text.ids[-int(min(keep, len(text.ids))) :])
        ids = self._ending_ids(text, keep, "the prompt")
        if len(ids) > keep:
            return self._from_ids(ids[-int(keep) :])
        return Prompt(inputs=ids if self._form == "ids" else self._with_one_bos(text), tokens=len(ids))

    def _given_ids(self, ids: list[int]) -> Prompt:
        """The caller's own ids. A server that takes text encodes it anew, and scores must fit the ids."""
        if len(ids) > self._limits.prompt:
            raise self._limits.overflow("the prompt")
        if self._form == "ids":
            return Prompt(inputs=ids, tokens=len(ids))
        text = self._template.decode(ids)
        encoded = self._template.encode(text)
        if self._request.parameters.prompt_logprobs and encoded != ids:
            raise UnsupportedOption(
                "this backend takes text, and would score other tokens than these", field="input"
            )
        return Prompt(inputs=self._with_one_bos(text), tokens=len(encoded))

    def _chat(self, chat: list[Message]) -> Prompt:
        parameters = self._request.parameters
        server_tools = tuple(self._tools) if self._strategy is ToolStrategy.SERVER else ()
        if self._template.tokenizer is None:
            return replace(self._written(chat), server_tools=server_tools)
        if parameters.truncate and self._form != "messages":
            if media_of(chat):
                raise UnsupportedOption("a chat with images cannot be cut by tokens", field="truncate")
            characters = int(min(parameters.truncate, self._limits.prompt + 1)) * MAX_TOKEN_CHARS
            text = self._text(fitting.keep_ends(chat, characters))
            ids = self._ending_ids(text, parameters.truncate, "what `truncate` leaves")
            return self._from_ids(ids[-parameters.truncate :])
        answer, cut = parameters.sampling_parameters.max_new_tokens, parameters.on_overflow == "cut"
        if parameters.keep_all_turns:
            fitted, ids = fitting.fit_whole(chat, self, self._limits)
        else:
            fitted, ids = fitting.fit(chat, self, self._limits, answer=answer, cut=cut)
        return replace(
            Prompt(inputs=ids, images=self._placed_images(fitted))
            if self._form == "ids"
            else self._written(fitted),
            tokens=len(ids),
            server_tools=server_tools,
            dropped_messages=len(chat) - len(fitted),
        )

    def _ending_ids(self, text: str, keep: float, what: str) -> list[int]:
        """The ids of an end of the text that has its last `keep` tokens. Raises if those are too many."""
        template, limit = self._template, self._limits.prompt
        if len(text) > self._limits.characters:
            if keep > limit:
                raise self._limits.overflow(what, len(text))
            text = text[-int(self._limits.characters) :]
        end = text if len(text) <= min(keep, limit) else self._counter.ending(text, min(keep, limit))
        if len(end) < len(text) and keep > limit:
            raise self._limits.overflow(what)
        ids = template.encode(end) if isinstance(self._request.input, str) else template.encode_chat(end)
        if min(len(ids), keep) > limit:
            raise self._limits.overflow(what)
        return ids

    def _with_reader(self, prompt: Prompt) -> Prompt:
        """The prompt with what reads its response, and what constrains that once the thought is over."""
        request, format = self._request, self._format()
        opening = format.opening_in(self._end_of(prompt)) if format.thought else ""
        one_call = not request.parameters.parallel_tool_calls
        new_reader = partial(ResponseReader, format, opening=opening, tools=request.tools, one_call=one_call)
        is_native = format.thought or (format.calls and self._strategy is ToolStrategy.TEMPLATE)
        prompt = replace(
            prompt, markers=tuple(sorted(format.markers)), markup=format.name if is_native else ""
        )

        is_forced = request.must_call and can_force_call(self._template, self._capabilities)
        if not is_forced and prompt.grammar is None:
            return replace(prompt, new_reader=new_reader if format.name else None)
        may_call = bool(request.tools) and not is_forced
        if request.thought is None and (may_call or format.may_think(opening)):
            gate: Literal["thought", "thought_or_call"] = "thought_or_call" if may_call else "thought"
            return replace(prompt, grammar=None, new_reader=new_reader, gate=gate, markup=format.name)

        thought = format.finished_thought(opening, request.thought or "")
        answer = format.thought.answer if format.thought else ""
        if not is_forced:
            return self._continued(replace(prompt, markers=()), thought + answer)
        syntax = cast(CallSyntax, format.calls)
        if "grammar" not in self._capabilities.options:
            new_reader = partial(new_reader, opening=syntax.lead)
            return self._continued(
                replace(prompt, grammar=None, new_reader=new_reader), thought + syntax.lead
            )
        # The grammar is that of a JSON call, which reads as natural only after the opening of one.
        lead = (
            syntax.lead.removesuffix("[")
            if isinstance(syntax.body, JsonCalls) and not syntax.bare
            else answer
        )
        grammar = tool_format.call_grammar(request.tools)
        return self._continued(
            replace(prompt, grammar=grammar, new_reader=_new_bare_call_reader), thought + lead
        )

    def _format(self) -> ResponseFormat:
        """What this pass's response is read for. A server that takes messages has read the reasoning."""
        format = ResponseFormat() if self._form == "messages" else self._template.format
        if not (self._request.involves_tools or (format.thought and format.thought.always_calls)):
            return replace(format, calls=None)
        if self._strategy is ToolStrategy.PROMPTED:
            return replace(format, calls=HERMES, skips=(*format.skips, tool_format.MADE_UP_RESULT))
        return format

    def _end_of(self, prompt: Prompt) -> str:
        if isinstance(prompt.inputs, str):
            return prompt.inputs
        return self._template.decode(cast(list[int], prompt.inputs[-_MAX_OPENING_TOKENS:]))

    def _continued(self, prompt: Prompt, text: str) -> Prompt:
        """The prompt with the start of its response. A server that takes messages cannot be given one."""
        if not text or self._form == "messages":
            return prompt
        ids = self._template.encode(text, as_prompt=False) if self._template.tokenizer else []
        inputs = (
            prompt.inputs + text if isinstance(prompt.inputs, str) else cast(list[int], prompt.inputs) + ids
        )
        return replace(prompt, inputs=inputs, max_new_tokens=prompt.max_new_tokens - len(ids))

    def _prepared(self, chat: Sequence[Message]) -> list[Message]:
        """The chat with its markers escaped, and with what the model has to know about tools."""
        request, template = self._request, self._template
        must_be_told = request.must_call and self._strategy is not ToolStrategy.SERVER
        notes = [request.parameters.tool_prompt, _MUST_CALL if must_be_told else None]
        if request.tools and any(notes):
            chat = tool_format.with_instructions(chat, "\n\n".join(filter(None, notes)))
        checkpoint()
        chat = [self._escaped.get(id(message)) or self._escape(message) for message in chat]
        if self._form != "messages":
            chat = template.with_thoughts(chat)
        if self._strategy is ToolStrategy.PROMPTED:
            return tool_format.without_tool_roles(chat, self._tools)
        if self._strategy is ToolStrategy.TEMPLATE and self._tools and not self._template_tools:
            return tool_format.with_listing(chat, self._tools, template.format.calls)
        return chat

    def _escape(self, message: Message) -> Message:
        escaped = self._escaper.message(message)
        if id(message) in self._own_messages:  # These outlive the builder, so their ids stay theirs.
            self._escaped[id(message)] = escaped
        return escaped

    def _written(self, chat: Sequence[Message]) -> Prompt:
        if self._form == "messages":
            return Prompt(inputs=self._prepared(chat))
        if self._form == "ids":
            raise InvalidRequest("This backend takes token ids, and the worker has no tokenizer.")
        text, images = media.placed(self._text(chat), media.images_of(chat))
        return Prompt(inputs=self._with_one_bos(text), images=images)

    def _text(self, chat: Sequence[Message]) -> str:
        """The rendered chat, with a numbered mark for each image unless a server is to render it."""
        earlier, text = self._rendered
        if not text or list(map(id, chat)) != list(map(id, earlier)):
            text = self._render(chat)
            self._rendered = list(chat), text
        return text

    def _render(self, chat: Sequence[Message]) -> str:
        if self._form == "messages":
            return self._template.text(tool_format.without_tool_roles(chat, self._tools))
        placeholder = self._capabilities.image_placeholder if self._counted_images(chat) else ""
        marked = media.with_marks(self._prepared(chat))
        return self._template.text(marked, self._template_tools, self._arguments, placeholder)

    def _counted_images(self, chat: Sequence[Message]) -> list[ImagePart]:
        """The chat's images, if their tokens are part of the ids."""
        return media.images_of(chat) if self._capabilities.image_text else []

    def _placed_images(self, chat: Sequence[Message]) -> tuple[ImagePart, ...]:
        """The chat's images in the order of its ids."""
        images = media.images_of(chat)
        return media.placed(self._text(chat), images)[1] if images else ()

    def _image_text(self, image: ImagePart) -> str:
        assert self._capabilities.image_text is not None
        if image.data not in self._image_texts:
            checkpoint()
            self._image_texts[image.data] = self._capabilities.image_text(image)
        return self._image_texts[image.data]

    def _estimated_tokens(self, prompt: Prompt, size: int) -> int:
        """`size` is that of the prompt as JSON, in which an image's bytes say nothing of its tokens."""
        if self._form == "ids":
            return len(prompt.inputs)
        chat = cast(list[Message], prompt.inputs) if self._form == "messages" else []
        attached = [*prompt.images, *media_of(chat)]
        of_text = prompt.tokens or (size - sum(len(part.data) for part in attached)) // _BYTES_PER_TOKEN
        return of_text + IMAGE_TOKENS_GUESS * len(attached)

    def _from_ids(self, ids: list[int]) -> Prompt:
        return Prompt(inputs=ids if self._form == "ids" else self._template.decode(ids), tokens=len(ids))

    def _with_one_bos(self, text: str) -> str:
        return self._template.with_one_bos(text, server_adds_it=self._capabilities.adds_special_tokens)
