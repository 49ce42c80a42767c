"""OpenAI's request bodies, as submissions. No I/O."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from worker.errors import InvalidRequest
from worker.gateway import bodies
from worker.gateway.apis.openai.messages import ChatMessage, our_chat
from worker.gateway.bodies import MAX_COPIES, Copies, GrammarFormat, Json, Options, RequestModel, Submission
from worker.protocol import Name

MAX_MESSAGES = 4096
COMPLETION_TOKENS = 16
_CACHE_FIELDS = ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")


class _Function(RequestModel):
    """A function that the caller offers to the model."""

    name: str
    description: str = ""
    parameters: Json = Field({"type": "object", "properties": {}})
    arguments: Json | None = None
    """TGI's name for `parameters`."""
    strict: bool | None = None

    def ours(self) -> Json:
        fields = {"name": self.name, "description": self.description, "strict": self.strict}
        return fields | {"parameters": self.arguments or self.parameters}


class _Tool(RequestModel):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: _Function


class _Reasoning(RequestModel):
    """`reasoning` as OpenRouter and Ollama take it, and `thinking` as Anthropic, DeepSeek and Z.ai do."""

    effort: str = ""
    enabled: bool | None = None
    type: Literal["enabled", "adaptive", "disabled"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool) else given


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

    without_effect: ClassVar[Collection[str]] = ("store", "service_tier", "prediction", *_CACHE_FIELDS)
    unsupported: ClassVar[Mapping[str, str]] = {
        **Options.unsupported,
        "audio": "only text is supported",
        "functions": "use tools",
        "function_call": "use tool_choice",
        "web_search_options": "name the workers' tools in plugins",
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: list[_Tool] = Field([], max_length=bodies.max_items("tools"), fail_fast=True)
    tool_choice: Any = "auto"
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    safety_identifier: bodies.UserName = None
    reasoning_effort: str = ""
    reasoning: _Reasoning = _Reasoning()
    thinking: _Reasoning = _Reasoning()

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
            reasoning_effort=self._effort(),
        )
        options.setdefault("user", self.safety_identifier)
        chat = our_chat(self.messages)
        return Submission(self.model, [chat], options, spellings, self.n, self.stream, self.wants_logprobs)

    def _effort(self) -> tuple[str, str | None]:
        """The field that says how much the model is to think, and what it says. Turning thinking off wins."""
        switches = {"reasoning": self.reasoning, "thinking": self.thinking}
        for field, given in switches.items():
            if given.enabled is False or given.type == "disabled":
                return field, "none"
        efforts = {f"{field}.effort": given.effort for field, given in switches.items()}
        efforts["reasoning_effort"] = self.reasoning_effort
        named = [(field, effort.lower()) for field, effort in efforts.items() if effort]
        if len({effort for _, effort in named}) > 1:
            raise InvalidRequest("the request also gives it under another name", field=named[-1][0])
        turned_on = [(field, "medium") for field, given in switches.items() if given.enabled or given.type]
        return [*named, *turned_on, ("reasoning_effort", None)][0]

    def _tool_choice(self) -> Json | str:
        match self.tool_choice:
            case "auto" | "none" | "required":
                return str(self.tool_choice)
            case {"function": {"name": str(name)}} | {"name": str(name)} | str(name):
                return {"name": name}
        raise InvalidRequest("use auto, none or required, or name one function", field="tool_choice")


class CompletionBody(OpenAiBody):
    """The body of `POST /v1/completions`."""

    unsupported: ClassVar[Mapping[str, str]] = {
        **Options.unsupported,
        "suffix": "filling in the middle is not supported",
    }

    prompt: list[str] = Field(min_length=1, max_length=MAX_COPIES)
    max_tokens: int | None = None
    best_of: Copies | None = None
    echo: bool = False
    logprobs: int | None = None

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[str])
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
        submission = Submission(self.model, self.prompt, options, spellings, copies, self.stream)
        return submission._replace(with_tokens=options["logprobs"], echoes=self.echo)
