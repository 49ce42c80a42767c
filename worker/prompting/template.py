"""A chat as the text or the token ids that a model reads."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from worker.errors import ConfigError, InvalidRequest
from worker.prompting.escaping import MARKER_SHAPES, MarkerEscaper
from worker.prompting.formats.chat import FALLBACK_EOS, FORMATS
from worker.protocol import Message, ToolDefinition

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE = "\ue000"
_MAX_HEADING_CHARS = 32
_PROBE_CHAT = (
    Message(role="system", content=_PROBE),
    Message(role="user", content=_PROBE),
    Message(role="assistant", content=_PROBE),
    Message(role="user", content=_PROBE),
)


class ChatTemplate:
    """A model's chat template, with its tokenizer if the worker has one. Raises `ConfigError`.

    `choice` is the name of one of our formats or a Jinja file; without it, the model's own template is used.
    Chats must be escaped before they are rendered. Every method blocks, and is safe in threads.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase | None", choice: str | None = None) -> None:
        self.tokenizer = tokenizer
        self._eos = str(getattr(tokenizer, "eos_token", None) or FALLBACK_EOS)
        self.is_fallback = choice is None and not getattr(tokenizer, "chat_template", None)
        if self.is_fallback:
            choice = "oasst"
        self.name = f"the {choice}" if choice else "its own"
        self._source = _read_source(choice, self._eos) if choice else None
        self.turn_markers = FORMATS[choice].markers(self._eos) if choice in FORMATS else [self._eos]

        self._has_system_role = self._shows_system_message()
        try:
            probe = self.text(_PROBE_CHAT)
        except InvalidRequest as error:
            raise ConfigError(f"{error} Give another --chat-template.") from None
        source = self._source or str(getattr(tokenizer, "chat_template", ""))
        control_tokens = self._control_tokens(source)
        markers = control_tokens | _markers_in(source, probe, control_tokens)
        self.escaper = MarkerEscaper(markers, by_shape=tokenizer is None)
        self.escaper_for_ids = MarkerEscaper(markers - control_tokens)
        """An escaper that leaves control tokens alone, since `ids` encodes those as plain text."""

        self._bos = self._added_bos()
        self.response_template = None if choice in FORMATS else getattr(tokenizer, "response_template", None)
        fields = self.response_template["fields"] if self.response_template else ()
        self.knows_tools = "tool_calls" in fields and "tools" in source

    def text(self, chat: Sequence[Message], tools: Sequence[ToolDefinition] = ()) -> str:
        return str(self._apply(chat, tools, tokenize=False))

    def ids(self, chat: Sequence[Message], tools: Sequence[ToolDefinition] = ()) -> list[int]:
        ids: list[int] = self._apply(chat, tools, tokenize=True)
        return ids if not self._bos or ids[:1] == self._bos else self._bos + ids

    def with_one_bos(self, text: str, *, server_adds_it: bool) -> str:
        """The text to send so that the model reads exactly one BOS, if it has that."""
        if not (self._bos and self.tokenizer):
            return text
        bos = str(self.tokenizer.bos_token)
        return ("" if server_adds_it else bos) + text.removeprefix(bos)

    def encode(self, text: str, *, as_prompt: bool = True) -> list[int]:
        """Text as it is, special tokens included. A prompt begins with one BOS, if the model has that."""
        assert self.tokenizer is not None
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return self._bos + ids if as_prompt and self._bos and ids[:1] != self._bos else ids

    def decode(self, ids: Sequence[int]) -> str:
        assert self.tokenizer is not None
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _shows_system_message(self) -> bool:
        """Whether the template has a system role. Some refuse one, and some leave it out."""
        chat = [Message(role="system", content="Zq1"), Message(role="user", content="Hi")]
        try:
            return "Zq1" in self._render(chat, (), False)
        except Exception:
            return False

    def _apply(self, chat: Sequence[Message], tools: Sequence[ToolDefinition], *, tokenize: bool) -> Any:
        if not self._has_system_role and [message.role for message in chat[:2]] == ["system", "user"]:
            chat = [chat[0].joined(chat[1], "\n\n").model_copy(update={"role": "user"}), *chat[2:]]
        try:
            return self._render(chat, tools, tokenize)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = " ".join(str(error).split())[:300].rstrip(".")
            raise InvalidRequest(f"the chat template refuses this chat: {reason}.", field="input") from None

    def _render(self, chat: Sequence[Message], tools: Sequence[ToolDefinition], tokenize: bool) -> Any:
        messages = [_as_dict(message) for message in chat]
        if self.tokenizer is None:
            return _compile(self._source or "").render(
                messages=messages, add_generation_prompt=True, bos_token="", eos_token=self._eos
            )
        return self.tokenizer.apply_chat_template(
            messages,
            tools=[*as_functions(tools)] or None,
            chat_template=self._source,
            add_generation_prompt=True,
            tokenize=tokenize,
            return_dict=False,
            sanitize_control_tokens=tokenize,
        )

    def _control_tokens(self, source: str) -> set[str]:
        added = self.tokenizer.added_tokens_decoder.values() if self.tokenizer else ()
        return {
            token.content
            for token in added
            if token.special or (token.content in source and not token.content.isspace())
        }

    def _added_bos(self) -> list[int]:
        """The BOS that the tokenizer adds to a text. Some name one that they never add."""
        if self.tokenizer is None or self.tokenizer.bos_token is None:
            return []
        bos: list[int] = self.tokenizer.encode(str(self.tokenizer.bos_token), add_special_tokens=False)
        return bos if self.tokenizer.encode("a")[:1] == bos else []


def as_functions(tools: Sequence[ToolDefinition]) -> list[dict[str, Any]]:
    fields = set(ToolDefinition.model_fields)
    return [{"type": "function", "function": tool.model_dump(include=fields)} for tool in tools]


def _as_dict(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    return fields


def _markers_in(source: str, probe: str, control_tokens: set[str]) -> set[str]:
    """The markers of a known shape, and the headings between the probe's turns, such as `### User:`."""
    markers = set(re.findall(MARKER_SHAPES, source + probe))
    known = "".join(f"{re.escape(marker)}|" for marker in markers | control_tokens)
    for piece in map(str.strip, re.split(f"{known}{_PROBE}|\n", probe)):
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


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


@cache
def _compile(source: str) -> Template:
    """Compiles a template as transformers does, without the second that importing it takes."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return environment.from_string(source, globals={"raise_exception": _raise_exception})
