"""OpenAI's request bodies, as submissions. No I/O."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from worker.errors import InvalidRequest
from worker.gateway import bodies
from worker.gateway.bodies import MAX_COPIES, Copies, GrammarFormat, Json, Options, RequestModel, Submission
from worker.protocol import Name

MAX_MESSAGES = 4096
COMPLETION_TOKENS = 16
_CACHE_FIELDS = ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")


class _Call(RequestModel):
    """The function of an earlier call."""

    name: Name
    arguments: Json = Field({})

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, arguments: Any, info: ValidationInfo) -> Any:
        if not isinstance(arguments, str):
            return arguments
        data, totals = arguments.encode() or b"{}", info.context
        if totals is not None:  # The body's own limit does not see into strings.
            totals["values"] += bodies.count_values(data)
            if totals["values"] > bodies.MAX_JSON_VALUES:
                raise ValueError(f"those of all calls may have {bodies.MAX_JSON_VALUES} values together")
        try:
            return bodies.parse_json(data)
        except InvalidRequest:
            raise ValueError("it must be a JSON object") from None


class _ToolCall(RequestModel):
    """A call that the assistant made earlier in the chat."""

    id: Name = Field(coerce_numbers_to_str=True)
    type: Literal["function"] = "function"
    function: _Call


class _Message(RequestModel):
    """A message of the chat. Unknown fields are passed over, since callers send back all that they got."""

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
    """A function that the caller offers to the model."""

    name: str
    description: str = ""
    parameters: Json = Field({"type": "object", "properties": {}})
    arguments: Json | None = None
    """TGI's name for `parameters`."""

    def ours(self) -> Json:
        parameters = self.arguments or self.parameters
        return {"name": self.name, "description": self.description, "parameters": parameters}


class _Tool(RequestModel):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: _Function


class _StreamOptions(RequestModel):
    """What a stream is to carry besides the choices."""

    include_usage: bool = False


class OpenAiBody(Options):
    """What the bodies of chats and of completions share."""

    model: Name | None = None
    n: Copies = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: GrammarFormat = GrammarFormat(type="text")


class ChatBody(OpenAiBody):
    """The body of `POST /v1/chat/completions`."""

    without_effect: ClassVar[tuple[str, ...]] = ("store", "service_tier", "prediction", *_CACHE_FIELDS)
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
    tools: list[_Tool] = Field([], max_length=bodies.max_items("tools"), fail_fast=True)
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
        options, spellings = self.options(
            "messages",
            max_new_tokens=(limit, getattr(self, limit)),
            logprobs=("logprobs", self.wants_logprobs),
            top_n_tokens=("top_logprobs", self.top_logprobs),
            grammar=("response_format", self.response_format.grammar("response_format")),
            tools=("tools", [tool.function.ours() for tool in self.tools]),
            tool_choice=("tool_choice", self._tool_choice()),
        )
        options.setdefault("user", self.safety_identifier)
        chat = [message.ours(index) for index, message in enumerate(self.messages)]
        return Submission(self.model, [chat], options, spellings, self.n, self.stream, self.wants_logprobs)

    def _tool_choice(self) -> Json | str:
        match self.tool_choice:
            case "auto" | "none" | "required":
                return str(self.tool_choice)
            case {"function": {"name": str(name)}} | {"name": str(name)} | str(name):
                return {"name": name}
        raise InvalidRequest("use auto, none or required, or name one function", field="tool_choice")


class CompletionBody(OpenAiBody):
    """The body of `POST /v1/completions`."""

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
        options, spellings = self.options(
            "prompt",
            max_new_tokens=("max_tokens", 1 if self.only_scores else self.max_tokens),
            logprobs=("logprobs" if scored else "best_of", scored or copies > self.n),
            top_n_tokens=("logprobs", self.logprobs),
            prompt_logprobs=("echo", scored and self.echo),
            grammar=("response_format", self.response_format.grammar("response_format")),
        )
        options.setdefault("max_new_tokens", COMPLETION_TOKENS)
        with_tokens = options["logprobs"]
        return Submission(self.model, self.prompt, options, spellings, copies, self.stream, with_tokens)
