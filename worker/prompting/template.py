"""A chat as the text or the token ids that a model reads, and what its template tells of the model."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worker.errors import ConfigError, InvalidRequest
from worker.prompting import media
from worker.prompting.escaping import MARKER_SHAPES, TOKEN_BREAK, MarkerEscaper
from worker.prompting.formats import notation, probes
from worker.prompting.formats import tools as tool_format
from worker.prompting.formats.chat import FALLBACK_EOS, FORMATS
from worker.prompting.formats.choice import choose_format, describe
from worker.prompting.formats.detection import detect_calls, detect_input, detect_thought
from worker.prompting.formats.probes import Prober
from worker.prompting.formats.responses import ResponseFormat
from worker.prompting.renderer import Renderer
from worker.prompting.roles import RoleRepairer
from worker.prompting.sandbox import Program, RenderError, TooCostly
from worker.prompting.thinking import TemplateArguments
from worker.protocol import JsonObject, Message, ToolDefinition

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_HEADING_CHARS = 32
_PROBE_CHAT = (Message(role="system", content="Zqsystem"), probes.ASKING, probes.ANSWERING, probes.ASKING)


class ChatTemplate:
    """A model's chat template, with its tokenizer if the worker has one. Raises `ConfigError`.

    `choice` is the name of one of our formats or a Jinja file; without it, the model's own template is used.
    `response_choice` is `--response-template`. Chats must be escaped before they are rendered. Every method
    blocks, and is safe in threads.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase | None",
        choice: str | None = None,
        response_choice: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        eos = str(getattr(tokenizer, "eos_token", None) or FALLBACK_EOS)
        own_source = getattr(tokenizer, "chat_template", None)
        self.is_fallback = choice is None and not own_source
        if self.is_fallback:
            choice = "oasst"
        self.name = f"the {choice}" if choice else "its own"
        self.turn_markers = FORMATS[choice].markers(eos) if choice in FORMATS else [eos]
        self._bos = self._added_bos()
        sources = _read_source(choice, eos) if choice else own_source
        # A checkpoint's response template goes with its own chat format, not with one of ours.
        own_responses = None if choice in FORMATS else getattr(tokenizer, "response_template", None)
        try:
            self._learn(_renderer(sources, tokenizer, eos), own_responses, response_choice)
        except (RenderError, InvalidRequest) as error:
            reason = str(error).removeprefix("input: ").rstrip(".")
            raise ConfigError(
                f"Cannot use the chat template: {reason}. Give another --chat-template."
            ) from None

    def _learn(self, renderer: Renderer, own_responses: object, response_choice: str | None) -> None:
        """Probe the template for its formats, its variables and its markers."""
        renderer = detect_input(renderer)
        source = "\n".join([*renderer.program.constants, *renderer.tool_program.constants])
        added = [*self.tokenizer.added_tokens_decoder.values()] if self.tokenizer else []
        vocabulary = {token.content for token in added}
        thought = detect_thought(Prober(renderer), source, vocabulary)
        calls, self._renderer = detect_calls(renderer, thought, vocabulary)
        detected = ResponseFormat(thought=thought, calls=calls)
        self.format, origin = choose_format(detected, own_responses, response_choice)
        self.description = describe(self.format, origin)

        prober = Prober(self._renderer)
        self.arguments = TemplateArguments(prober, thinks=self.format.thought is not None)
        self._roles = RoleRepairer(prober, self.format.calls)
        self._thoughts_go_in_text = self._takes_thought_in_text(prober)

        tool_round = prober.after_question(probes.CALLING, probes.RESULT)
        markers = {*self.format.markers, *detected.markers, *re.findall(notation.TAG, tool_round)}
        if self.format.calls:  # A result may have to be written as text.
            markers |= {tool_format.RESULT_START, tool_format.RESULT_END}
        control_tokens = {
            token.content
            for token in added
            if token.special
            or token.content in markers
            or (token.content.strip() and token.content in source)
        }
        probe = self.text(_PROBE_CHAT)
        markers |= control_tokens | _markers_in(source, probe, control_tokens)
        self.boundaries = sorted(
            marker for marker in markers if marker in probe.partition(probes.QUESTION)[2]
        )
        """The markers between turns."""
        removed = list(dict.fromkeys([*renderer.program.removed, *renderer.tool_program.removed]))
        self.escaper = MarkerEscaper(markers, by_shape=self.tokenizer is None, removed=removed)
        self.escaper_for_ids = MarkerEscaper(markers - control_tokens, tokens=control_tokens, removed=removed)
        """An escaper after which `encode_chat` makes plain text of a control token."""

    def text(
        self,
        chat: Sequence[Message],
        tools: Sequence[ToolDefinition] = (),
        arguments: JsonObject | None = None,
        image_placeholder: str = "",
    ) -> str:
        """The chat, whatever its order of roles, with nothing left out. Raises `InvalidRequest`.

        With `image_placeholder`, the chat's image marks end up where the template writes that token.
        """
        try:
            chat = self._roles.repaired(chat, has_tools=bool(tools))
            if image_placeholder:
                return self._with_images(chat, tools, arguments, image_placeholder)
            return self._renderer.render(chat, tools, arguments)
        except RenderError as error:
            field = "chat_template_kwargs" if arguments and self._renders(chat, tools) else "input"
            verb = "cannot render this chat, as" if isinstance(error, TooCostly) else "refuses this chat:"
            raise InvalidRequest(f"the chat template {verb} {error}.", field=field) from None

    def shows(self, tools: Sequence[ToolDefinition]) -> bool:
        """Whether the template presents these tools. Some have no place for any, or fail on some schemas."""
        try:
            text = self._renderer.render([probes.ASKING], tools)
        except RenderError:
            return False
        return all(tool.name in text for tool in tools) and text != self._renderer.render([probes.ASKING])

    def with_thoughts(self, chat: Sequence[Message]) -> list[Message]:
        """The chat with the latest calls' reasoning in their text, if the template takes it only so."""
        if not (self._thoughts_go_in_text and (thought := self.format.thought)):
            return list(chat)
        start = max((index for index, message in enumerate(chat) if message.role == "user"), default=0)
        return [
            message.model_copy(update={"content": thought.written(message.reasoning) + message.content})
            if index > start and message.reasoning and message.tool_calls
            else message
            for index, message in enumerate(chat)
        ]

    def with_one_bos(self, text: str, *, server_adds_it: bool) -> str:
        """The text to send so that the model reads exactly one BOS, if it has that."""
        if not (self._bos and self.tokenizer):
            return text
        bos = str(self.tokenizer.bos_token)
        return ("" if server_adds_it else bos) + text.removeprefix(bos)

    def encode(self, text: str, *, as_prompt: bool = True) -> list[int]:
        """Text as it is, special tokens included. A prompt begins with one BOS, if the model has that."""
        assert self.tokenizer is not None
        ids: list[int]
        if self.tokenizer.is_fast:  # transformers would also work out offsets, which takes as long again.
            ids = self.tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        else:
            ids = self.tokenizer.encode(text, add_special_tokens=False)
        return self._with_bos(ids) if as_prompt else ids

    def encode_chat(self, text: str) -> list[int]:
        """A rendered chat, in which no token spans a `TOKEN_BREAK`."""
        if TOKEN_BREAK not in text:
            return self.encode(text)
        from transformers.utils.chat_template_utils import encode_marked_chat

        return self._with_bos(encode_marked_chat(self.tokenizer, text))

    def decode(self, ids: Sequence[int]) -> str:
        assert self.tokenizer is not None
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _with_images(
        self,
        chat: Sequence[Message],
        tools: Sequence[ToolDefinition],
        arguments: JsonObject | None,
        token: str,
    ) -> str:
        numbers = [number for message in chat for number in media.numbers_in(message.content)]
        with_parts = replace(self._renderer, image_parts=True)
        with suppress(RenderError):
            text = with_parts.render(chat, tools, arguments)
            if text.count(token) == len(numbers):
                return media.filled(text, token, map(media.mark, numbers))
        # The template has no place for some image, as in a tool's result. Then all go in as text, each
        # between whatever the template writes around one in a user's message.
        asking = Message(role="user", content=probes.QUESTION + media.mark(0) + probes.ANSWER)
        around = re.search(
            f"{probes.QUESTION}(.*){re.escape(token)}(.*){probes.ANSWER}",
            Prober(with_parts).render([asking]),
            re.DOTALL,
        )
        before, after = around.groups() if around else ("", "")
        text = self._renderer.render(chat, tools, arguments)
        return media.NUMBERED_MARK.sub(lambda found: before + found[0] + after, text)

    def _renders(self, chat: Sequence[Message], tools: Sequence[ToolDefinition]) -> bool:
        try:
            self._renderer.render(chat, tools)
        except RenderError:
            return False
        return True

    def _takes_thought_in_text(self, prober: Prober) -> bool:
        if (thought := self.format.thought) is None:
            return False
        as_field, in_text = [
            prober.after_question(probes.CALLING.model_copy(update=update), probes.RESULT, with_tool=True)
            for update in ({"reasoning": probes.THOUGHT}, {"content": thought.written(probes.THOUGHT)})
        ]
        # Some templates write an empty thought of their own before the text.
        is_the_only_one = len(notation.pattern(thought.opens).findall(in_text)) == 1
        return probes.THOUGHT not in as_field and probes.THOUGHT in in_text and is_the_only_one

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if not self._bos or ids[:1] == self._bos else self._bos + ids

    def _added_bos(self) -> list[int]:
        """The BOS that the tokenizer adds to a text. Some name one that they never add."""
        if self.tokenizer is None or self.tokenizer.bos_token is None:
            return []
        bos: list[int] = self.tokenizer.encode(str(self.tokenizer.bos_token), add_special_tokens=False)
        return bos if self.tokenizer.encode("a")[:1] == bos else []


def _renderer(sources: Any, tokenizer: "PreTrainedTokenizerBase | None", eos: str) -> Renderer:
    """`sources` is a template, or a checkpoint's templates by name."""
    named = sources if isinstance(sources, dict) else {"default": sources}
    program = Program(named.get("default") or next(iter(named.values())))
    return Renderer(
        program=program,
        tool_program=Program(named["tool_use"]) if "tool_use" in named else program,
        special_tokens=tokenizer.special_tokens_map if tokenizer else {"bos_token": "", "eos_token": eos},
    )


def _markers_in(source: str, probe: str, control_tokens: set[str]) -> set[str]:
    """The markers of a known shape, and the tags and headings between the probe's turns, as `### User:`."""
    markers = {*re.findall(MARKER_SHAPES, source + probe), *re.findall(notation.TAG, probe)}
    known = "".join(f"{re.escape(marker)}|" for marker in markers | control_tokens)
    for piece in map(str.strip, re.split(f"{known}Zq[a-z]+|\n", probe)):
        # A bare word, such as the role after `<|im_start|>`, is too common to be escaped.
        if len(piece) <= _MAX_HEADING_CHARS and re.search(r"\w.*[:>\]]$|^#+ ?\w", piece):
            markers.add(piece)
    return markers


def _read_source(choice: str, eos: str) -> str:
    if choice in FORMATS:
        return FORMATS[choice].jinja(eos)
    try:
        return Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError):
        names = ", ".join(FORMATS)
        raise ConfigError(f"--chat-template {choice!r} is not {names} or a readable Jinja file.") from None
