"""OpenAI's request bodies, as submissions. No I/O."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from worker.errors import InvalidRequest
from worker.gateway import bodies
from worker.gateway.apis.openai.messages import ChatMessage, our_chat
from worker.gateway.bodies import (
    MAX_COPIES,
    MAX_MESSAGES,
    Copies,
    GrammarFormat,
    Json,
    Options,
    RequestModel,
    Submission,
    given_twice,
)
from worker.protocol import Name

COMPLETION_TOKENS = 16
_Prompt = str | list[int]
_NO_PREFILL = "the model always begins a new turn. Use /v1/completions"
_CACHE_FIELDS = ("prompt_cache_retention", "prompt_cache_options")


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

    @field_validator("type", mode="before")
    @classmethod
    def _only_functions(cls, kind: Any) -> Any:
        if kind != "function":
            raise ValueError("only function tools are supported. Name the workers' own tools in plugins")
        return kind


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
        "continue_final_message": _NO_PREFILL,
        "echo": "use /v1/completions",
        "chat_template": "the worker's own template is used",
        **dict.fromkeys(("system", "instructions", "documents"), "put it into messages"),
        "previous_response_id": "use /v1/responses",
        "background": "use /v1/replies or /v1/responses",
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
    add_generation_prompt: Literal[True] = True

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or bool(self.top_logprobs)

    def submission(self) -> Submission:
        self._refuse_by_content()
        tools, tool_choice = self._tools()
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        options, spellings = self.options(
            "messages",
            max_new_tokens=(limit, getattr(self, limit)),
            logprobs=("logprobs", self.wants_logprobs),
            top_n_tokens=("top_logprobs", self.top_logprobs),
            grammar=("response_format", self.response_format.grammar("response_format")),
            tools=("tools", [tool.ours() for tool in tools]),
            tool_choice=("tool_choice", tool_choice),
            reasoning_effort=self._effort(),
        )
        options.setdefault("user", self.safety_identifier)
        chat = our_chat(self.messages)
        submission = Submission(self.model, [chat], options, spellings, self.n, self.stream)
        return submission._replace(with_tokens=self.wants_logprobs, keeps_filtered=True)

    def _refuse_by_content(self) -> None:
        """Refuse the unknown fields that change the result only with some values, or in one place."""
        extra, is_free_text = self.model_extra or {}, self.response_format.type == "text"
        match extra:
            case {"moderation": {"policy": {"input": {"mode": "block"}} | {"output": {"mode": "block"}}}}:
                raise InvalidRequest("only the workers' hooks can block a reply", field="moderation.policy")
        for name in ("text", "output_config"):  # Where Responses and Messages have the answer's format.
            match extra.get(name):
                case {"format": {"type": "json_object" | "json_schema"}} if is_free_text:
                    raise InvalidRequest("this API calls it response_format", field=f"{name}.format")
        for name in ("prefix", "partial"):  # How Mistral, DeepSeek and Qwen are asked to continue a message.
            if (self.messages[-1].model_extra or {}).get(name):
                raise InvalidRequest(_NO_PREFILL, field=f"messages.{len(self.messages) - 1}.{name}")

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
            raise given_twice(named[-1][0])
        turned_on = [(field, "medium") for field, given in switches.items() if given.enabled or given.type]
        return [*named, *turned_on, ("reasoning_effort", None)][0]

    def _tools(self) -> tuple[list[_Function], Json | str]:
        """The caller's functions that the model is offered, and our `tool_choice`."""
        functions = [tool.function for tool in self.tools]
        match self.tool_choice:
            case "auto" | "none" | "required":
                return functions, str(self.tool_choice)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
                return _allowed(functions, allowed), mode
            case {"function": {"name": str(name)}} | {"name": str(name)} | str(name):
                return functions, {"name": name}
        advice = "use auto, none or required, name one function, or give allowed_tools with a mode and tools"
        raise InvalidRequest(advice, field="tool_choice")


def _allowed(functions: list[_Function], allowed: list[Any]) -> list[_Function]:
    """Those of the functions that a `tool_choice` of the type `allowed_tools` names."""
    known, names = {function.name for function in functions}, set()
    for index, tool in enumerate(allowed):
        match tool:
            case {"function": {"name": str(name)}} | {"name": str(name)} if name in known:
                names.add(name)
            case _:
                field = f"tool_choice.allowed_tools.tools.{index}"
                raise InvalidRequest("it names none of the functions in tools", field=field)
    return [function for function in functions if function.name in names]


class CompletionBody(OpenAiBody):
    """The body of `POST /v1/completions`."""

    unsupported: ClassVar[Mapping[str, str]] = {
        **Options.unsupported,
        "suffix": "filling in the middle is not supported",
        "prompt_embeds": "give text or token ids as the prompt",
    }

    prompt: list[_Prompt]
    max_tokens: int | None = None
    best_of: Copies | None = None
    echo: bool = False
    logprobs: int | None = None

    @field_validator("prompt", mode="plain", json_schema_input_type=_Prompt | list[str] | list[list[int]])
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        prompts = given if isinstance(given, list) and not _is_ids(given) else [given]
        if not (all(isinstance(prompt, str) for prompt in prompts) or all(map(_is_ids, prompts))):
            raise ValueError("give a string, a list of token ids, or a list of several of one kind")
        if not 1 <= len(prompts) <= MAX_COPIES:
            raise ValueError(f"give from 1 to {MAX_COPIES} prompts")
        return prompts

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
        scored, has_ids = self.logprobs is not None, not isinstance(self.prompt[0], str)
        if has_ids and self.echo and not scored:
            raise InvalidRequest("token ids are echoed only with logprobs", field="echo")
        options, spellings = self.options(
            "prompt",
            max_new_tokens=("max_tokens", 1 if self.only_scores else self.max_tokens),
            logprobs=("logprobs" if scored else "best_of", scored or copies > self.n),
            top_n_tokens=("logprobs", self.logprobs),
            input_is_ids=("prompt", has_ids),
            prompt_logprobs=("echo", scored and self.echo),
            grammar=("response_format", self.response_format.grammar("response_format")),
        )
        options.setdefault("max_new_tokens", COMPLETION_TOKENS)
        prompts = [it if isinstance(it, str) else " ".join(map(str, it)) for it in self.prompt]
        submission = Submission(self.model, prompts, options, spellings, copies, self.stream)
        return submission._replace(with_tokens=options["logprobs"], echoes=self.echo, keeps_filtered=True)


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(type(id) is int and id >= 0 for id in prompt)
