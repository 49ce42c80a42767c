"""The bodies of Anthropic's API, as submissions. No I/O."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from worker.errors import InvalidRequest
from worker.gateway.apis.anthropic.blocks import Content, Text
from worker.gateway.apis.anthropic.messages import InputMessage, our_chat
from worker.gateway.bodies import (
    MAX_MESSAGES,
    Json,
    Options,
    RequestModel,
    Submission,
    given_twice,
    max_items,
)
from worker.protocol import Name

COUNT_DEADLINE = 30.0
"""How many seconds a count waits for a worker, unless its request has a `deadline`."""
_MAX_USER_CHARS = 256


class _Tool(RequestModel):
    """A function that the caller offers to the model."""

    without_effect: ClassVar[Collection[str]] = ("cache_control", "eager_input_streaming")

    type: str = "custom"
    name: Name
    description: str = ""
    input_schema: Json
    strict: bool | None = None

    @field_validator("type")
    @classmethod
    def _is_custom(cls, kind: str) -> str:
        if kind != "custom":
            advice = "Define the tool by its input_schema, or name one of the workers' tools in plugins"
            raise ValueError(f"{kind[:64]} is not supported. {advice}")
        return kind

    def ours(self) -> Json:
        fields = {"name": self.name, "description": self.description, "strict": self.strict}
        return fields | {"parameters": self.input_schema}


class _ToolChoice(RequestModel):
    """Whether the model has to call a tool, and whether it may call several at once."""

    type: Literal["auto", "any", "none", "tool"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def ours(self) -> Json | str:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("Field required", field="tool_choice.name")
        return {"name": self.name}


class _Thinking(RequestModel):
    """Whether the model thinks, and whether the caller is shown its thoughts."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    display: str = ""


class _Format(RequestModel):
    """The schema that the answer has to match."""

    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _OutputConfig(RequestModel):
    """How much the model thinks, and the form of its answer."""

    unsupported: ClassVar[Mapping[str, str]] = {"schema": "it belongs in output_config.format"}

    effort: str | None = None
    format: _Format | None = None


class _Body(Options):
    """What a request for a message and a request for a count share."""

    without_effect: ClassVar[Collection[str]] = ("cache_control", "service_tier", "speed")
    unsupported: ClassVar[Mapping[str, str]] = {
        **Options.unsupported,
        **dict.fromkeys(("logprobs", "top_n_tokens"), "this API has no log-probabilities"),
        "response_format": "use output_config.format",
        "mcp_servers": "name the workers' tools in plugins",
        "container": "code execution is not supported",
        "compaction": "it is not supported",
        "thread": "send the whole chat with each request",
    }

    model: Name | None = None
    system: Content[Text] = Field([])
    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[_Tool] = Field([], max_length=max_items("tools"), fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    """The earlier name of `output_config.format`."""

    def _submission(self, chat: list[Json], **translated: tuple[str, Any]) -> Submission:
        one_call = self.tool_choice.disable_parallel_tool_use
        options, spellings = self.options(
            "messages",
            tools=("tools", [tool.ours() for tool in self.tools]),
            tool_choice=("tool_choice", self.tool_choice.ours()),
            parallel_tool_calls=("tool_choice.disable_parallel_tool_use", False if one_call else None),
            grammar=self._grammar(),
            reasoning_effort=self._effort(),
            **translated,
        )
        options.setdefault("user", self._user())
        return Submission(self.model, [chat], options, spellings)

    def _grammar(self) -> tuple[str, Json | None]:
        field, format = "output_config.format", self.output_config.format
        if self.output_format and format and self.output_format != format:
            raise given_twice("output_format")
        if self.output_format:
            field, format = "output_format", self.output_format
        return field, {"type": "json", "value": format.json_schema} if format else None

    def _effort(self) -> tuple[str, str | None]:
        """The field that says how much the model is to think, and what it says. Turning thinking off wins."""
        if self.thinking.type == "disabled":
            return "thinking", "none"
        if self.output_config.effort:
            return "output_config.effort", self.output_config.effort.lower()
        is_given_by_name = "reasoning_effort" in (self.model_extra or {})
        return "thinking", "medium" if self.thinking.type and not is_given_by_name else None

    def _user(self) -> str | None:
        """`metadata.user_id`, or its digest if it is longer than our names may be."""
        user = self.metadata.get("user_id")
        if not isinstance(user, str | None):
            raise InvalidRequest("Input should be a valid string", field="metadata.user_id")
        if user and len(user) > _MAX_USER_CHARS:
            return hashlib.sha256(user.encode()).hexdigest()
        return user or None


class MessageBody(_Body):
    """The body of `POST /v1/messages`."""

    max_tokens: int
    stop_sequences: list[str] = Field([], fail_fast=True)
    stream: bool = False

    @property
    def shows_thinking(self) -> bool:
        return self.thinking.type != "disabled" and self.thinking.display != "omitted"

    def submission(self) -> Submission:
        chat = our_chat(self.system, self.messages)
        if chat[-1]["role"] == "assistant":
            # Anthropic's API would continue that message, where a worker would begin another.
            prefill = chat.pop()
            if prefill["content"] or prefill["tool_calls"]:
                problem = "prefilling the assistant's message is not supported. End with a user's message"
                raise InvalidRequest(problem, field=f"messages.{len(self.messages) - 1}")
        submission = self._submission(chat, max_new_tokens=("max_tokens", self.max_tokens))
        if self.stop_sequences:
            if self.stop:
                raise given_twice("stop")
            submission.options["stop"] = list(filter(None, self.stop_sequences))
            submission.spellings["stop"] = "stop_sequences"
        return submission._replace(stream=self.stream, keeps_filtered=True)


class CountBody(_Body):
    """The body of `POST /v1/messages/count_tokens`."""

    without_effect: ClassVar[Collection[str]] = (*_Body.without_effect, "max_tokens", "stop_sequences")

    def submission(self) -> Submission:
        submission = self._submission(our_chat(self.system, self.messages), count_only=("count_only", True))
        submission.options.setdefault("deadline", COUNT_DEADLINE)
        return submission
