"""OpenAI's request bodies, as orders. No I/O."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from worker.errors import InvalidRequest
from worker.gateway.bodies import (
    Copies,
    GrammarFormat,
    Json,
    Options,
    RequestModel,
    Submission,
    count_values,
    max_items,
    parse_json,
)
from worker.gateway.options import MAX_COPIES, MAX_JSON_VALUES, MAX_MESSAGES
from worker.protocol import Name

COMPLETION_TOKENS = 16


class _Call(RequestModel):
    name: Name
    arguments: Json = Field({})

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, arguments: Any, info: ValidationInfo) -> Any:
        if not isinstance(arguments, str):
            return arguments
        data, totals = arguments.encode() or b"{}", info.context
        if totals is not None:  # The body's own limit does not see into strings.
            totals["values"] += count_values(data)
            if totals["values"] > MAX_JSON_VALUES:
                raise ValueError(f"those of all calls may have {MAX_JSON_VALUES} values together")
        try:
            return parse_json(data)
        except InvalidRequest:
            raise ValueError("it must be a JSON object") from None


class _ToolCall(RequestModel):
    id: Name = Field(coerce_numbers_to_str=True)
    type: Literal["function"] = "function"
    function: _Call


class _Message(RequestModel):
    """Other fields are passed over, since callers send back the whole message that they got."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    tool_calls: list[_ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = Field(None, coerce_numbers_to_str=True)

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    def ours(self, index: int) -> Json:
        if self.content is None and self.role != "assistant":
            raise InvalidRequest("Field required", field=f"messages.{index}.content")
        if self.tool_calls and self.role != "assistant":
            raise InvalidRequest("only the assistant calls tools", field=f"messages.{index}.tool_calls")
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content or "",
            "tool_calls": [{"id": call.id, **dict(call.function)} for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }


def _text_of(part: Any) -> str:
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise ValueError("each part must be an object with a type")
    if kind not in ("text", "refusal"):
        raise ValueError(f"parts of type {kind[:32]} are not supported: only text is")
    if not isinstance(text := part.get(kind), str):
        raise ValueError(f"a {kind} part needs a string as its {kind}")
    return text


class _Function(RequestModel):
    name: str
    description: str = ""
    parameters: Json = Field({"type": "object", "properties": {}})
    arguments: Json | None = None
    """TGI's name for `parameters`."""

    def ours(self) -> Json:
        return {
            "name": self.name,
            "description": self.description,
            "parameters": self.arguments or self.parameters,
        }


class _Tool(RequestModel):
    type: Literal["function"] = "function"
    function: _Function


class _StreamOptions(RequestModel):
    include_usage: bool = False


class OpenAiBody(Options):
    model: Name | None = None
    n: Copies = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: GrammarFormat = GrammarFormat(type="text")


class ChatBody(OpenAiBody):
    without_effect: ClassVar[frozenset[str]] = frozenset(
        {"store", "service_tier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    unsupported: ClassVar[Mapping[str, str]] = {
        "audio": "only text is supported",
        "functions": "use tools",
        "function_call": "use tool_choice",
        "web_search_options": "name the workers' tools in plugins",
    }

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: list[_Tool] = Field([], max_length=max_items("tools"), fail_fast=True)
    tool_choice: Any = "auto"
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    safety_identifier: Name | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None

    @property
    def dropped_options(self) -> list[str]:
        """Hints that no backend is given."""
        return sorted({"reasoning_effort", "verbosity"} & self.model_fields_set)

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or bool(self.top_logprobs)

    def submission(self) -> Submission:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        translated = {
            "max_new_tokens": getattr(self, limit),
            "logprobs": self.wants_logprobs,
            "top_n_tokens": self.top_logprobs,
            "grammar": self.response_format.grammar("response_format"),
            "tools": [tool.function.ours() for tool in self.tools],
            "tool_choice": self._tool_choice(),
        }
        spellings = {
            "input": "messages",
            "max_new_tokens": limit,
            "top_n_tokens": "top_logprobs",
            "grammar": "response_format",
        }
        chat = [message.ours(index) for index, message in enumerate(self.messages)]
        submission = self._submission(self.model, [chat], self.n, translated, spellings)
        return replace(submission, user=self.user or self.safety_identifier)

    def _tool_choice(self) -> Json | str:
        match self.tool_choice:
            case "auto" | "none" | "required":
                return str(self.tool_choice)
            case {"function": {"name": str(name)}} | {"name": str(name)} | str(name):
                return {"name": name}
        raise InvalidRequest("use auto, none or required, or name one function", field="tool_choice")


class CompletionBody(OpenAiBody):
    unsupported: ClassVar[Mapping[str, str]] = {"suffix": "filling in the middle is not supported"}

    prompt: list[str] = Field(min_length=1, max_length=MAX_COPIES)
    max_tokens: int | None = None
    best_of: Copies | None = None
    echo: bool = False
    logprobs: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and not all(isinstance(item, str) for item in prompt):
            raise ValueError("give text: token ids are not supported")
        return prompt if isinstance(prompt, list) else [prompt]

    @property
    def only_scores(self) -> bool:
        """How evaluation harnesses ask for the prompt's log-probabilities alone."""
        return self.echo and self.max_tokens == 0

    def submission(self) -> Submission:
        copies = self.best_of or self.n
        if copies < self.n:
            raise InvalidRequest("it must be at least n", field="best_of")
        if self.stream and copies > self.n:
            raise InvalidRequest("the best cannot be known while streaming", field="best_of")
        if self.stream and self.only_scores:
            raise InvalidRequest("there is nothing to stream with 0", field="max_tokens")
        if copies * len(self.prompt) > MAX_COPIES:
            raise InvalidRequest(f"prompts times n, or best_of, may be at most {MAX_COPIES}", field="prompt")
        scored = self.logprobs is not None
        translated = {
            "max_new_tokens": 1 if self.only_scores else self.max_tokens,
            "logprobs": scored or copies > self.n,
            "top_n_tokens": self.logprobs,
            "prompt_logprobs": scored and self.echo,
            "grammar": self.response_format.grammar("response_format"),
        }
        spellings = {
            "input": "prompt",
            "max_new_tokens": "max_tokens",
            "logprobs": "logprobs" if scored else "best_of",
            "top_n_tokens": "logprobs",
            "prompt_logprobs": "echo",
            "grammar": "response_format",
        }
        submission = self._submission(self.model, self.prompt, copies, translated, spellings)
        return replace(submission, options={"max_new_tokens": COMPLETION_TOKENS, **submission.options})
